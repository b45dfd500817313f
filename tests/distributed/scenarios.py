"""Run by test_ranks.py, alone or under torchrun: `scenarios.py FOLDER MODEL NAME...` trains each into FOLDER/NAME."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
from tensor_envs import Points
from toys import Throttle

import offbeat

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
# One minibatch, since each rank shuffles its own transitions. Five copies, so that the ranks' shares differ.
PPO = {"envs": 5, "rollout_steps": 16, "minibatch_size": 80, "epochs": 3, "steps": 320, "hidden": (8,), "workers": 0}


def clone(**settings):
    rng = np.random.default_rng(0)
    obs = rng.normal(size=(300, 3)).astype(np.float32)
    data = {"obs": obs, "action": np.tanh(obs[:, :1]), "weight": rng.random(300), "episode": np.arange(300) // 10}
    return offbeat.clone(data, steps=12, effective_batch=33, validate_every=4, hidden=(8,), **settings)


def vowels(completions, **_):
    return [sum(map(text.count, "aeiou")) + len(text) / 10 for text in completions]


def tune(**settings):
    sizes = {"batch_prompts": 3, "group_size": 4, "max_new_tokens": 6, "steps": 2, "advantage_scaling": "batch"}
    prompts = ["a cat", "the dog is", "one", "we go to the", "it", "so far"]
    return offbeat.tune(sys.argv[2], prompts=prompts, reward=vowels, kl_coef=0.1, eval_every=0, **sizes, **settings)


def tune_sharded(out, **settings):
    """The ranks have unequal numbers of passes. It stops, resumes and evaluates, each of which gathers the shards."""
    sizes = {"batch_prompts": 3, "group_size": 4, "max_new_tokens": 6, "steps": 3, "microbatch": 3, "eval_every": 2}
    prompts = ["a cat", "the dog is", "one", "we go to the", "it", "so far"]
    options = {"full_weights": True, "learning_rate": 1e-3, "kl_coef": 0.1, "gradient_checkpointing": True, "lag": 1}
    first = offbeat.tune(
        sys.argv[2] + "-capped",
        prompts=prompts,
        eval_prompts=prompts,
        reward=vowels,
        out=out,
        callback=lambda row: row["steps"] < 1,
        **sizes | options | settings,
    )
    offbeat.resume(first, reward=vowels, **settings)


def clone_language(**settings):
    data = [{"prompt": "ab" * n, "completion": "c" * (n % 3 + 1)} for n in range(1, 21)]
    return offbeat.clone(data, model=sys.argv[2], steps=2, effective_batch=5, validate_every=1, **settings)


def curriculum(out, **settings):
    """Every rank's callback sees the same rows and reaches its own copies, and one rank's stop ends them all."""
    seen = []

    def callback(row, run):
        run.set_attr("gravity", 1.0 + row["updates"])
        seen.append([row["steps"], row.get("mean_return"), run.get_attr("gravity")])
        return not (RANK == RANKS - 1 and row["updates"] == 2)

    result = offbeat.train("CartPole-v1", out=out, callback=callback, **PPO, **settings)
    Path(f"{out}-{RANK}.json").write_text(json.dumps([seen, result.steps, offbeat.load(result).spec.hidden]))


def on_device(**settings):
    sizes = {"rollout_steps": 8, "steps": 20_000, "epochs": 4, "learning_rate": 0.003, "time_baseline": True}
    return offbeat.train(partial(Points, 32, "next_step"), engine="torch", **sizes, **settings)


SCENARIOS = {
    "fused": partial(offbeat.train, "CartPole-v1", learning_rate=0.05, **PPO),
    "torch": partial(offbeat.train, "Pendulum-v1", engine="torch", time_baseline=True, desired_kl=0.001, **PPO),
    "gru": partial(offbeat.train, "CartPole-v1", memory="gru", memory_size=4, **PPO),
    "lag": partial(offbeat.train, "Pendulum-v1", lag=1, desired_kl=0.001, **PPO),
    "cost": partial(offbeat.train, Throttle, cost_limit=1, **PPO),
    "clone": clone,
    "clone-microbatch": partial(clone, microbatch=5),
    "clone-language": clone_language,
    "tune": tune,
    "tune-sharded": tune_sharded,
    "curriculum": curriculum,
    "on-device": on_device,
}

if __name__ == "__main__":
    for name in sys.argv[3:]:
        SCENARIOS[name](out=Path(sys.argv[1], name), progress=False)
