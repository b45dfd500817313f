"""`train` as a whole: seeds, automatic choices, and what it leaves in the run."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL, assert_same_weights, metrics, python, settings_of, spec_of
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Careless, Counter, Spaces, Toy, toy

import offbeat
from offbeat.envs.sources import make_env_source
from offbeat.ppo import defaults
from offbeat.training import placement


def weights(env, **settings):
    return offbeat.load(offbeat.train(env, **SMALL | {"steps": 300} | settings)).weights


@pytest.mark.parametrize("env", ["Pendulum-v1", "envpool:CartPole-v1", Careless, Spaces])
@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_one_seed_drives_every_stream(env, engine):
    first, again, other = (weights(env, seed=seed, engine=engine) for seed in (1, 1, 2))
    assert_same_weights(first, again)
    assert not np.array_equal(first["critic.layers.0.weight"], other["critic.layers.0.weight"])


@pytest.mark.parametrize("env", ["CartPole-v1", "envpool:Pendulum-v1"])
def test_the_number_of_workers_does_not_change_the_weights(env):
    settings = {"envs": 5, "steps": 1000, "max_episode_steps": 11}
    assert_same_weights(weights(env, workers=0, **settings), weights(env, workers=2, **settings))


def test_evaluating_does_not_change_the_weights():
    assert_same_weights(weights(Careless), weights(Careless, eval_every=64))


def test_the_engines_train_the_same_policy_and_continue_each_other():
    runs = [offbeat.train("Pendulum-v1", steps=160, engine=engine, **SMALL).run for engine in ("fused", "torch")]
    for run, other in zip(runs, ("torch", "fused"), strict=True):
        record = json.loads((run / "config.json").read_text())
        record["settings"]["engine"] = other
        (run / "config.json").write_text(json.dumps(record))
        offbeat.resume(run, steps=320, progress=False)
    first, second = (offbeat.load(run).weights for run in runs)
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=1e-4)


def test_the_fused_engine_never_imports_torch_and_acting_needs_no_numba():
    code = "import sys, offbeat; {}; print(sorted({{'torch', 'numba'}} & sys.modules.keys()))"
    assert python(code.format("offbeat.train('CartPole-v1', steps=99, out='run', tensorboard=True)")) == "['numba']\n"
    assert python(code.format("offbeat.evaluate('run')")) == "[]\n"


def test_a_run_holds_its_files_and_every_automatic_choice(run):
    names = {"config.json", "metrics.jsonl", "policy.safetensors", "checkpoint.safetensors", "report.html"}
    assert {path.name for path in run.iterdir()} - {".lock", "evaluation.json"} == names
    left_open = {name for name, value in settings_of(run).items() if value in (None, "auto")}
    assert left_open == {
        "stop_at_return",
        "env_kwargs",
        "max_episode_steps",
        "image_size",
        "ray",
        "masks",
        "init",
        "cost_limit",
        "desired_kl",
    }
    logged = {
        "kl",
        "clip_fraction",
        "policy_loss",
        "value_loss",
        "entropy",
        "explained_variance",
        "mean_return",
    }
    assert logged | {"collect_seconds", "update_seconds"} <= metrics(run)[-1].keys()


def test_a_runs_config_reproduces_it(run):
    again = offbeat.train("CartPole-v1", config=run / "config.json", progress=False)
    assert (again.run / "policy.safetensors").read_bytes() == (run / "policy.safetensors").read_bytes()


def test_overriding_a_runs_config_makes_its_automatic_choices_again(run):
    again = offbeat.train("CartPole-v1", config=run, learning_rate=0.01, progress=False)
    assert settings_of(again).items() >= {"critic_learning_rate": 0.01, "envs": 2, "hidden": [8]}.items()


def test_the_fused_engine_refuses_another_device():
    spec = spec_of(Toy.observation_space, Toy.action_space)
    with pytest.raises(offbeat.InputError, match="runs on the CPU"):
        defaults.resolve({"engine": "fused", "device": "cuda"}, make_env_source(Toy), spec)


def test_a_repeated_runs_choices_stay_automatic(run):
    repeat = offbeat.train("CartPole-v1", config=run, progress=False)
    warm = offbeat.train("CartPole-v1", config=repeat.run, init=run, progress=False)
    assert settings_of(repeat)["warmup_steps"] == 0 and settings_of(warm)["warmup_steps"] == 4 * 2 * 16


@pytest.mark.parametrize(("hidden", "engine"), [((64, 64), "fused"), ((2048, 2048), "torch")])
def test_the_automatic_engine(hidden, engine):
    assert settings_of(offbeat.train(Toy, **SMALL | {"steps": 2, "hidden": hidden}))["engine"] == engine


def test_workers_are_automatic_only_where_they_pay_and_can_run(monkeypatch):
    monkeypatch.setattr(placement, "usable_cores", lambda: 2)
    lock = threading.Lock()

    def automatic_workers(env, steps):
        return settings_of(offbeat.train(env, steps=steps, callback=lambda row, run: False, progress=False))["workers"]

    assert [
        automatic_workers("CartPole-v1", 10**5),
        automatic_workers("CartPole-v1", 10**6),
        automatic_workers(Toy, 10**5),
    ] == [0, 2, 2]
    assert automatic_workers(lambda: lock and Toy(), 10**6) == 0
    with pytest.raises(offbeat.InputError, match="cannot be sent"):
        offbeat.train(lambda: lock and Toy(), workers=2)


def test_the_callback_sees_every_row_and_can_stop_the_run():
    rows = []
    run = offbeat.train(Counter, callback=lambda row: rows.append(row) or len(rows) < 3, **SMALL)
    assert rows == metrics(run)
    assert run.steps == 96


def test_stopping_at_a_return():
    run = offbeat.train(toy("Counter"), stop_at_return=15, **SMALL)
    assert (run.steps, run.mean_return) == (128, 15)  # the first update with 20 episodes behind it
    assert offbeat.resume(run, progress=False).steps == 128
    assert offbeat.resume(run, steps=256, progress=False).steps == 256


def test_the_best_policy_is_kept_beside_the_last():
    class Fading(Toy):
        """Each copy that is made pays by a schedule: the probe, two for training, then the evaluations."""

        pays = iter([0, 0, 0, 1, 3, 2, 0, 0])

        def __init__(self):
            super().__init__(length=1)
            self.pay = next(self.pays)

        def reward(self, action):
            return self.pay + 1e-9 * action

    snapshots = {}

    def take_snapshot(row):
        snapshots[row["steps"]] = offbeat.load("run").weights

    offbeat.train(Fading, out="run", steps=224, eval_every=64, checkpoint_seconds=0, callback=take_snapshot, **SMALL)
    scores = {row["steps"]: round(row["eval_return"]) for row in metrics("run") if "eval_return" in row}
    assert scores == {64: 1, 128: 3, 192: 2, 224: 0}
    assert_same_weights(offbeat.load("run/best.safetensors").weights, snapshots[128])


def test_several_seeds_equal_separate_runs():
    result = offbeat.train("CartPole-v1", out="many", steps=300, seeds=[3, 5], **SMALL)
    assert [run.run for run in result.runs] == [Path("many/seed-3"), Path("many/seed-5")]
    assert result.mean_return == np.mean([run.mean_return for run in result.runs])
    assert_same_weights(offbeat.load("many/seed-5").weights, weights("CartPole-v1", seed=5))
    with pytest.raises(offbeat.InputError, match="holds 2 runs"):
        offbeat.load("many")


def test_tensorboard_reads_the_metrics():
    run = offbeat.train(Counter, steps=96, tensorboard=True, **SMALL)
    events = EventAccumulator(str(run.run / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("mean_return")] == [
        (32, 15),
        (64, 15),
        (96, 15),
    ]


def test_an_info_key_that_never_appears_gets_a_notice():
    with pytest.warns(UserWarning, match="never put 'thrice'"):
        offbeat.train(Counter, steps=64, info_keys=["thrice"], **SMALL)


def test_metadata_travels_with_the_policy():
    run = offbeat.train(Toy, steps=32, metadata={"robot": "Ünit 7", "joints": [1, 2]}, **SMALL)
    assert offbeat.load(run).metadata == {"robot": "Ünit 7", "joints": [1, 2]}
