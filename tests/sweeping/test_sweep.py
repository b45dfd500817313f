"""Whole sweeps, with each trial in a process of its own."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from helpers import OFFBEAT, settings_of, wait_until
from toys import Throttle, toy

import offbeat
from offbeat.sweeping.jobs import Job, run_job
from offbeat.sweeping.search import finalists, pruning_thresholds, winner
from offbeat.sweeping.study import importances, suggest
from offbeat.sweeping.trials import Outcome, Trial
from offbeat.training.method import Range

QUICK = {"steps": 640, "envs": 2, "rollout_steps": 16, "epochs": 2, "finalists": 1, "final_seeds": 2, "parallel": 2}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in QUICK.items()]


def recorded_trials(folder="sweep"):
    path = Path(folder, "trials.json")
    return json.loads(path.read_text()) if path.exists() else []


def test_it_finds_better_settings_and_writes_them_for_config(cli, visit):
    Path("space.toml").write_text("learning-rate = [0, 0.02, 1e38]\n")
    output = cli("sweep", toy("Throttle"), *FLAGS, "--space", "space.toml", "--out", "sweep", "--json")
    result, trials = json.loads(output.out), recorded_trials()
    assert trials[0]["settings"] == {} and result["trials"] == 4, "the space is used up"
    assert [t["outcome"]["state"] for t in trials if t["settings"].get("learning_rate") == 1e38] == ["failed"]
    assert result["settings"] == {"learning_rate": 0.02} and settings_of(result["run"])["learning_rate"] == 0.02

    # The winner's figure is that of runs on other seeds, which its settings file repeats.
    again = offbeat.train(toy("Throttle"), config=result["config"], seeds="1,2", progress=False)
    assert again.mean_return == result["mean_return"] > result["default_return"]
    assert "fresh seeds" in visit(Path(result["report"])).inner_text(".findings")

    assert "another steps" in cli("sweep", toy("Throttle"), "--space", "space.toml", "--out", "sweep").err


def test_it_resumes_after_kill_9_and_leaves_no_process():
    command = [*OFFBEAT, "sweep", toy("Throttle"), *FLAGS, "--trials", "3", "--out", "sweep"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: len(recorded_trials()) == 3 and psutil.Process(process.pid).children())
        children = psutil.Process(process.pid).children(recursive=True)
        os.kill(process.pid, signal.SIGKILL)
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
    before = recorded_trials()

    assert offbeat.resume("sweep", progress=False).trials == 3
    for earlier, trial in zip(before, recorded_trials(), strict=True):
        assert trial["settings"] == earlier["settings"] and trial["outcome"]["state"] == "complete"
        assert earlier["outcome"] in (None, trial["outcome"])


def test_a_simulator_that_crashes_its_process_fails_every_trial_by_name():
    class Crashing(Throttle):
        def reward(self, action):
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(offbeat.RunError, match="Every trial .* killed by SIGKILL"):  # noqa: RUF043
        offbeat.sweep(Crashing, algo="sac", trials=2, steps=100, progress=False)


def test_a_run_is_pruned_where_it_falls_under_a_threshold():
    settings = {"steps": 640, "envs": 2, "rollout_steps": 16}
    outcome = run_job(Job("ppo", {"env": Throttle}, settings, Path("run"), None, thresholds=[0.0, 49.0]))
    assert outcome.state == "pruned" and len(outcome.milestones) == 2 and outcome.score is None


def test_thresholds_are_the_lower_quartile_and_then_the_median():
    trials = [Trial(n, {}, Outcome("complete", 0, milestones=[n, 10 * n])) for n in range(5)]
    assert pruning_thresholds(trials) == [1, 20]
    assert pruning_thresholds(trials[:3]) == [None, None]


def test_fresh_seeds_decide_and_a_missed_cost_limit_loses():
    def trial(number, score, *fresh):
        return Trial(number, {}, Outcome("complete", score), {str(seed): run for seed, run in enumerate(fresh)})

    defaults, lucky = trial(0, 1, Outcome("complete", 5)), trial(1, 99, Outcome("complete", 4))
    unsafe = trial(2, 50, Outcome("complete", 80, is_feasible=False))
    assert finalists([defaults, lucky, unsafe, trial(3, 2)], 2) == [defaults, lucky, unsafe]
    assert winner([defaults, lucky, unsafe]) is defaults


def test_the_search_closes_in_on_an_optimum_and_says_what_mattered():
    space = {"rate": Range(1e-5, 1.0, log=True), "idle": Range(0, 100), "hidden": ((8,), (8, 8))}
    defaults, trials = {"rate": 7.0, "idle": 3, "hidden": (8,)}, []
    for number in range(40):
        settings = suggest(space, trials, defaults, seed=0) if trials else {}
        error = (settings or defaults)["rate"] / 1e-3
        trials.append(Trial(number, settings, Outcome("complete", -max(error, 1 / error))))
    assert max(trial.outcome.score for trial in trials) > -1.5
    assert next(iter(importances(space, trials, defaults))) == "rate"


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"lerning_rate": [1]}, "Did you mean 'learning_rate'"),
        ({"gamma": {"low": 0.9, "high": 2}}, "at most 1"),
        ({"gamma": {"low": 0, "high": 1, "log": True}}, "0 < low"),
        ({"gamma": 0.9}, "a list of choices"),
        ({"hidden": {"low": 1, "high": 9}}, "not a number"),
        ({"steps": [1, 2]}, "the same in every trial"),
        ({"clip": [0.1]}, "both given and in the search space"),
    ],
)
def test_a_bad_space_is_refused_before_any_trial(space, message):
    with pytest.raises(offbeat.InputError, match=message):
        offbeat.sweep(Throttle, space=space, clip=0.3, out="sweep")
    assert not Path("sweep").exists()
