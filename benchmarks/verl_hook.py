"""`audit_verl` in as much of verl as runs without a GPU. Run it in an environment that has verl and offbeat.

The trainer's class, its `_compute_old_log_prob`, its configuration and the transfer queue on Ray are verl's own. The
sampler and the actor's workers need a GPU, so planted rollouts stand in for them.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from planted_rollouts import BigramModel, Recipe, roll_out
from sealed import sealed

import offbeat


def train(folder: Path, recipe: Recipe, steps: int) -> list[dict[str, Any]]:
    """Each step's metrics."""
    import torch
    import transfer_queue
    import verl
    from hydra import compose, initialize_config_dir
    from tensordict import TensorDict
    from verl.trainer.ppo.v1 import get_trainer_cls

    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        config = compose("ppo_trainer", [f"trainer.default_local_dir={folder}"])
    trainer_class, rng = get_trainer_cls(config.trainer.v1.trainer_mode), np.random.default_rng(0)
    trainer, model, all_metrics = trainer_class.__new__(trainer_class), BigramModel(rng), []
    trainer.config, trainer.actor_rollout_wg = config, SimpleNamespace(compute_log_prob=lambda batch: batch)

    for step in range(1, steps + 1):
        dump = roll_out(model, recipe, rng)
        rows = []
        for index, length in enumerate(rng.integers(50, recipe.length, recipe.sequences)):
            prompt, tokens = torch.tensor(dump["prompt_tokens"][index]), torch.tensor(dump["tokens"][index][:length])
            train, sampler = (
                torch.tensor(dump[name][index][:length]).float() for name in ("logp_train", "logp_sampler")
            )
            whole = torch.cat([torch.zeros(len(prompt) - 1), train, torch.zeros(1)])  # entry i scores token i + 1
            rows.append({"prompts": prompt, "responses": tokens, "response_mask": torch.ones_like(tokens)})
            rows[-1] |= {"rollout_log_probs": sampler, "log_probs": whole, "entropy": torch.zeros_like(whole)}
        columns = {
            name: torch.nested.nested_tensor([row[name] for row in rows], layout=torch.jagged) for name in rows[0]
        }
        keys, tags = (
            [f"{folder.name}_{step}_{index}" for index in range(len(rows))],
            [{"min_global_steps": step - 1}] * len(rows),
        )
        transfer_queue.kv_batch_put(keys=keys, partition_id="train", fields=TensorDict(columns, len(rows)), tags=tags)
        trainer.global_steps = step
        all_metrics.append({})
        trainer._compute_old_log_prob(
            transfer_queue.KVBatchMeta(keys=keys, tags=tags, partition_id="train"), all_metrics[-1]
        )
    return all_metrics


def main() -> None:
    import ray
    import transfer_queue

    ray.init(num_cpus=8, include_dashboard=False, _node_ip_address="127.0.0.1")
    transfer_queue.init()
    with tempfile.TemporaryDirectory() as scratch:
        for name, recipe in {
            "sound": Recipe(length=64),
            "penalised": Recipe(length=64, penalty="presence 0.5"),
        }.items():
            metrics = train(Path(scratch, name), recipe, steps=3)[-1]
            verdict = {key: round(value, 4) for key, value in metrics.items() if key.startswith("offbeat/")}
            print(name, verdict, offbeat.audit(Path(scratch, name, "logprobs")).causes)

        offbeat.integrations.audit_verl(on_bug="stop")
        try:
            train(Path(scratch, "tempered"), Recipe(length=64, temperature=0.8), steps=5)
        except offbeat.RunError as error:
            print("tempered: stopped.", error)


if __name__ == "__main__":
    if "VERL_USE_EXTERNAL_MODULES" in os.environ:
        main()
    else:
        with sealed([sys.executable, __file__]) as (command, env):
            plugin = {"VERL_USE_EXTERNAL_MODULES": "offbeat.integrations.verl_plugin"}
            sys.exit(subprocess.run(command, env=env | plugin).returncode)
