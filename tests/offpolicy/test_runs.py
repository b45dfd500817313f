"""What `train --algo` refuses, and what its runs share with every other: workers, resuming, policies and reports."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from encoders import Reader
from gymnasium import spaces
from helpers import assert_same_weights, metrics, python, settings_of, wait_until
from logged import RISE, logged_run, report_findings
from offpolicy_runs import Corridor, tiny
from toys import Counter, Quiz, Spaces

import offbeat
from offbeat import storage
from offbeat.offpolicy import defaults

ENVS = {"sac": "Pendulum-v1", "dqn": "CartPole-v1"}
both = pytest.mark.parametrize("algo", ENVS)


@both
def test_the_update_ratio_does_not_depend_on_the_environments(algo):
    for envs, rollout_steps in ((1, 1), (3, 7), (20, 2)):
        settings = tiny(algo, steps=120, learning_starts=20, update_ratio=0.7, envs=envs, rollout_steps=rollout_steps)
        assert metrics(offbeat.train(ENVS[algo], **settings))[-1]["updates"] == 70


@both
def test_workers_do_not_change_the_result_but_the_seed_does(algo):
    runs = [
        offbeat.train(ENVS[algo], **tiny(algo, steps=480, envs=3, workers=w, seed=s))
        for w, s in ((0, 0), (2, 0), (0, 1))
    ]
    alone, with_workers, reseeded = (offbeat.load(run).weights for run in runs)
    assert_same_weights(alone, with_workers)
    assert not np.array_equal(alone["actor.layers.0.weight"], reseeded["actor.layers.0.weight"])


def test_workers_collect_while_the_learner_is_busy():
    class Logging(Corridor):
        def step(self, action):
            with Path("steps").open("a") as file:
                file.write(".")
            return super().step(action)

    def block_the_learner(row):
        wait_until(lambda: len(Path("steps").read_text()) == row["steps"] + 8)
        return False

    assert offbeat.train(Logging, **tiny("dqn", steps=64, workers=1, callback=block_the_learner)).steps == 8


@both
@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_resuming_restores_the_replay_buffer_and_the_learner(algo, engine):
    run = offbeat.train(ENVS[algo], **tiny(algo, steps=96, update_ratio=1, engine=engine)).run
    before, _ = storage.load_tensors(run / "checkpoint.safetensors")
    offbeat.resume(run, progress=False)
    again, _ = storage.load_tensors(run / "checkpoint.safetensors")
    assert_same_weights(*({k: v for k, v in state.items() if not k.startswith("replay.")} for state in (before, again)))

    offbeat.resume(run, steps=160, progress=False)
    after, _ = storage.load_tensors(run / "checkpoint.safetensors")
    assert after["updates"] == 160 - 16 and after["replay.cursors"].sum() > 160
    for env, rows in enumerate(before["replay.cursors"]):
        for name in ("replay.obs.0@0", "replay.actions@0", "replay.rewards@0"):
            np.testing.assert_array_equal(after[name][env::2][:rows], before[name][env::2][:rows])


def test_a_fused_run_never_imports_torch():
    code = "; ".join(f"offbeat.train({env!r}, steps=64, **{tiny(algo)})" for algo, env in ENVS.items())
    assert python(f"import offbeat, sys; {code}; print('torch' in sys.modules)").strip() == "False"


def test_an_encoder_is_trained_and_needed_again():
    env = partial(Quiz, masks="method")
    runs = [offbeat.train(env, encoder=Reader, **tiny("dqn", steps=48, learning_rate=rate)) for rate in (0, 0.01)]
    offbeat.resume(runs[1], steps=64, env=env, encoder=Reader, progress=False)
    fixed, moved = (offbeat.load(run, encoder=Reader).weights for run in runs)
    changed = {name for name in fixed if "encoder" in name and not np.array_equal(fixed[name], moved[name])}
    assert {name.split(".", 3)[3] for name in changed} == {
        f"screen.{n}.{p}" for n in (1, 2) for p in ("weight", "bias")
    }


def test_info_is_logged():
    rows = metrics(offbeat.train(Counter, **tiny("dqn", steps=80, log_every=40, info_keys="is_success")))
    assert [(row["steps"], row["final_info/is_success"], row["mean_return"]) for row in rows] == [
        (40, 1, 15),
        (80, 1, 15),
    ]


def test_a_stochastic_dqn_policy_is_epsilon_greedy_among_legal_actions():
    env = partial(Spaces, action_space=spaces.MultiDiscrete([2, 3]))
    policy, mask = offbeat.load(offbeat.train(env, **tiny("dqn", steps=48)), seed=0), [1, 1, 1, 0, 1]
    obs = np.zeros((40_000, 1))
    actions, counts = np.unique(policy.act_batch(obs, mask=mask, deterministic=False)[0], axis=0, return_counts=True)
    probabilities = np.exp(policy.log_prob(obs[:4], actions, mask=mask))
    assert actions.tolist() == [[0, 0], [0, 2], [1, 0], [1, 2]]
    assert sorted(probabilities) == pytest.approx([0.0125] * 3 + [0.9625])
    assert counts / len(obs) == pytest.approx(probabilities, abs=0.005)


MIXED = spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(2)])


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {"algo": "sac"}, r"takes Box actions, but CartPole-v1 has Discrete\(2\). Use --algo dqn"),
        ("Pendulum-v1", {"algo": "dqn"}, "takes discrete actions.*Use --algo sac"),
        (partial(Spaces, action_space=MIXED), {"algo": "sac"}, "Use --algo ppo"),
        (partial(Spaces, action_space=spaces.Box(0, np.inf, (2,))), {"algo": "sac"}, "action is unbounded"),
        (partial(Spaces, action_space=spaces.Box(-3e38, 3e38, (2,))), {"algo": "sac"}, "action is unbounded"),
        ("CartPole-v1", {"algo": "td3"}, "must be one of ppo, sac, dqn"),
        ("CartPole-v1", {"her": True}, "is a setting of --algo sac or dqn, but the algorithm is ppo"),
        ("CartPole-v1", {"algo": "dqn", "clip": 0.1}, "is a setting of --algo ppo, but the algorithm is dqn"),
        ("Pendulum-v1", {"algo": "sac", "epsilon": 0.1}, "is a setting of --algo dqn"),
        ("Pendulum-v1", {"algo": "sac", "buffer_size": 9}, "Stable-Baselines3's buffer_size is 'replay_size' here"),
        ("CartPole-v1", {"algo": "dqn", "her_fraction": 0.5}, "applies only with her"),
        ("CartPole-v1", {"algo": "dqn", "hold_steps": 5}, "applies only with init"),
        ("CartPole-v1", {"algo": "dqn", "replay_size": 10}, "must be at least 76 to hold a rollout"),
        ("CartPole-v1", {"algo": "dqn", "replay_size": 1e13}, "GB of memory. Lower --replay-size"),
    ],
)
def test_bad_input_is_refused_before_a_run_is_made(env, settings, message):
    with pytest.raises(offbeat.InputError, match=message):
        offbeat.train(env, **settings)
    assert not Path("runs").exists()


def test_the_automatic_replay_buffer_fits_the_machine(monkeypatch):
    monkeypatch.setattr(defaults, "memory_bytes", lambda: 2e6)
    run = offbeat.train(partial(Spaces, spaces.Box(0, 1, (1000,), np.float64)), **tiny("dqn", steps=400))
    assert 120 <= settings_of(run)["replay_size"] <= 125


def test_help_shows_the_chosen_algorithms_settings(cli, capfd):
    def shown(*words):
        with pytest.raises(SystemExit):
            cli("train", *words)
        text = capfd.readouterr().out
        return [f"  --{flag} " in text for flag in ("algo", "clip", "update-ratio", "temperature", "epsilon")]

    assert shown("--help") == [True, True, False, False, False]
    assert shown("--help", "--algo", "sac") == [True, False, True, True, False]
    assert shown("--algo=dqn", "-h") == [True, False, True, False, True]


def test_a_config_file_or_an_earlier_run_chooses_the_algorithm(cli):
    Path("dqn.toml").write_text('algo = "dqn"\nsteps = 64\nhidden = [8]')
    first = json.loads(cli("train", "CartPole-v1", "--config", "dqn.toml", "--epsilon", 0.5, "--json").out)["run"]
    again = offbeat.train("CartPole-v1", config=first, progress=False)
    assert settings_of(again) == settings_of(first) and settings_of(first)["epsilon"] == 0.5
    assert_same_weights(offbeat.load(first).weights, offbeat.load(again).weights)


def test_ppo_mentions_them_for_a_small_budget_only(cli):
    assert "--algo sac" in cli("train", "Pendulum-v1", "--steps", 64).err
    assert "--algo dqn" in cli("train", "CartPole-v1", "--steps", 64).err
    assert "--algo" not in cli("train", "CartPole-v1", "--stop-at-return", 0).err


@both
def test_the_report_of_several_seeds_has_the_algorithms_charts(algo, visit):
    offbeat.train(partial(Corridor, algo), seeds=[0, 1], out="run", **tiny(algo, steps=160))
    text = visit(Path("run/report.html")).inner_text("body")
    assert "Q-value" in text and ("Temperature" if algo == "sac" else "TD loss") in text


@pytest.mark.parametrize(("q_value", "diverges"), [(RISE / 4, False), (RISE, True), (-RISE, True)])
def test_a_diverging_q_is_found(q_value, diverges):
    columns = {"mean_return": RISE, "updates": RISE, "q_value": q_value, "largest_return": 100}
    assert (
        "The Q-values have diverged." in report_findings(logged_run("a", record={"kind": "dqn"}, **columns))
    ) == diverges


def test_a_real_divergence_and_a_lack_of_rewards_are_found():
    settings = tiny("dqn", steps=1200, gamma=1, tau=1, update_ratio=4, learning_rate=0.03, n_step=30)
    assert "The Q-values have diverged." in report_findings(offbeat.train(partial(Corridor, length=9), **settings))
    with pytest.warns(UserWarning, match="has been 0"):
        run = offbeat.train(partial(Corridor, reward=0.0), **tiny("dqn", steps=64))
    assert "Every reward has been 0." in report_findings(run)
