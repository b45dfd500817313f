"""What a method gets from the runner and the registry, shown on one that offbeat has never heard of."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from helpers import assert_same_weights, metrics
from toys import toy

import offbeat
from offbeat import registry, storage
from offbeat.training.launch import LaunchOptions, start_runs

EPISODE_STEPS = 5


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setitem(registry.METHODS, "search", "random_search")


def search(out, steps, *, seeds=None, callback=None, **settings):
    options = LaunchOptions(out, seeds, metadata={"by": "me"}, callback=callback, progress=False)
    return start_runs("search", {"env": toy("Toy"), "steps": steps, "checkpoint_seconds": 0, **settings}, options)


def test_one_registry_entry_gives_a_method_every_command(cli):
    run = search("run", steps=40).run
    assert [row["steps"] for row in metrics(run) if "eval_return" in row] == [20, 40]
    assert json.loads((run / "config.json").read_text())["automatic"] == ["eval_every"]
    assert "Random search run" in (page := (run / "report.html").read_text()) and "Best episode" in page
    assert offbeat.load(run / "best.safetensors").metadata == {"by": "me"}
    assert offbeat.record(run, episodes=2).steps == 2 * EPISODE_STEPS
    assert cli("resume", run, "--steps", 50).out.startswith("run: 50 steps, mean return 5")
    assert "takes no workers" in cli("resume", run, "--workers", 2).err
    with pytest.raises(offbeat.InputError, match="Did you mean 'noise_std'"):
        search("typo", steps=5, noise_st=1)


def test_a_signal_saves_and_resuming_ends_as_an_unbroken_run_does():
    def interrupt(row):
        if row["steps"] == 15:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        search("broken", steps=40, callback=interrupt)
    offbeat.resume("broken", progress=False)
    assert [row["steps"] for row in metrics("broken")] == list(range(EPISODE_STEPS, 41, EPISODE_STEPS))
    assert_same_weights(offbeat.load("broken").weights, offbeat.load(search("whole", steps=40)).weights)


def test_a_failed_update_is_never_saved(monkeypatch):
    import random_search

    def fails_in_its_second_update(self):
        for steps in (5, 10):
            with self._context.updating():
                self.steps = steps
                assert steps == 5, "diverged"
            yield

    monkeypatch.setattr(random_search.SearchTrainer, "train", fails_in_its_second_update)
    with pytest.raises(AssertionError, match="diverged"):
        search("run", steps=40)
    assert [row["steps"] for row in metrics("run")] == [5]
    assert storage.load_tensors(Path("run/checkpoint.safetensors"))[1]["steps"] == 5


def test_each_seed_is_the_run_that_it_would_be_alone():
    second = search("both", steps=20, seeds=[3, 4]).runs[1]
    assert_same_weights(offbeat.load(second).weights, offbeat.load(search("alone", steps=20, seed=4)).weights)


def test_every_seed_gets_the_inputs_that_the_command_began_with(run):
    Path("data").mkdir()
    offbeat.record(run, episodes=3, out="data/first.npz")

    def meddle(row):
        shutil.rmtree(run, ignore_errors=True)
        if not Path("data/second.npz").exists():
            offbeat.record(lambda obs: 0, env="CartPole-v1", episodes=3, out="data/second.npz")

    result = offbeat.clone("data", init=run, steps=1, seeds=[0, 1], callback=meddle, progress=False)
    assert [seed.details["episodes"] for seed in result.runs] == [3, 3]
