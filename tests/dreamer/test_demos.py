"""`dream --demos`: logs become replayed steps exactly as collected ones would."""

from pathlib import Path

import numpy as np
import pytest
from dreamer_runs import TINY, checkpoint
from gymnasium import spaces
from helpers import metrics
from toys import Quiz, Toy

import offbeat
from offbeat import InputError
from offbeat.storage import without_prefix

SHORT = TINY | {"batch_length": 2, "envs": 1, "learning_starts": 512, "train_ratio": 4}
LOG = """\
episode,x,action,reward,terminated,truncated
0,10,1,0.5,0,0
0,11,0,1.5,1,0
1,20,0,2.5,0,0
1,21,1,3.5,0,0
1,22,1,4.5,0,1
"""


class Slider(Toy):
    """Moves along a line, and pays for being far to the right."""

    observation_space = spaces.Box(-100, 100, (1,))

    def reset(self, **options):
        self.x = 0.0
        return super().reset(**options)

    def step(self, action):
        self.x += 2 * action - 1
        return super().step(action)

    def observe(self):
        return np.float32([self.x])

    def reward(self, action):
        return self.x


def replayed(run):
    return without_prefix("replay.", checkpoint(run))


def random_log(episodes):
    """Of `Slider` under a random policy, with next observations."""
    actions = np.random.default_rng(0).integers(2, size=(episodes, 5))
    after = (2 * actions - 1).cumsum(axis=1).astype(np.float32).reshape(-1, 1)
    before, ends = after - (2 * actions.reshape(-1, 1) - 1), np.arange(actions.size) % 5 == 4
    columns = {"observations": before, "next_observations": after, "actions": actions.ravel(), "rewards": after[:, 0]}
    np.savez("log.npz", **columns, terminated=np.zeros_like(ends), truncated=ends)
    return "log.npz"


def test_without_next_observations_a_termination_keeps_its_reward_and_a_truncation_loses_its_transition():
    Path("log.csv").write_text(LOG)
    steps = replayed(offbeat.dream(Slider, demos="log.csv", updates=1, **SHORT))
    assert steps["obs.0"][:, 0].tolist() == [10, 11, 11, 20, 21, 22]
    assert steps["action"][:, 0].tolist() == [1, 0, 0, 0, 1, 0]
    assert steps["reward"].tolist() == [0, 0.5, 1.5, 0, 2.5, 3.5]
    assert steps["first"].tolist() == [1, 0, 0, 1, 0, 0] and steps["last"].tolist() == [0, 0, 1, 0, 0, 1]
    assert steps["terminal"].tolist() == [0, 0, 1, 0, 0, 0]


@pytest.mark.parametrize("envs", [1, 4, 7])
def test_every_logged_transition_is_stored_once_among_any_number_of_environments(envs):
    log = np.load(random_log(episodes=9))
    run = offbeat.dream(Slider, demos="log.npz", updates=1, **SHORT | {"envs": envs})
    steps = replayed(run)
    is_arrival = ~steps["first"]
    is_arrival[steps["lengths"].cumsum()[:-1] % len(is_arrival)] = False
    after = np.flatnonzero(is_arrival)
    assert steps["reward"][after].tolist() == log["rewards"].tolist() == steps["obs.0"][after, 0].tolist()
    assert steps["action"][after - 1, 0].tolist() == log["actions"].tolist()


def test_a_policy_is_learned_from_logs_alone_and_the_run_resumes_without_them():
    learning = {"batch_size": 16, "batch_length": 6, "learning_rate": 5e-3, "warmup_updates": 10, "envs": 2}
    log = random_log(episodes=100)
    run = offbeat.dream(Slider, demos=log, updates=200, **SHORT | learning)
    assert run.steps == 0 and offbeat.evaluate(run, env=Slider).mean_return > 12  # the best is 15

    Path(log).unlink()
    stored = len(replayed(run)["reward"])
    offbeat.resume(run, env=Slider, steps=48, progress=False)
    assert len(replayed(run)["reward"]) > stored + 48 and metrics(run)[-1]["updates"] > 200


def test_logs_without_rewards_can_be_relabelled_and_added_to_an_earlier_run():
    world = offbeat.dream(Slider, steps=10, **SHORT)
    log = random_log(episodes=3)
    np.savez(log, **{name: column for name, column in np.load(log).items() if name != "rewards"})
    run = offbeat.dream(Slider, init=world, demos=log, relabel=lambda *step: -step[2][:, 0], updates=1, **SHORT)
    steps = replayed(run)
    assert len(steps["reward"]) == 12 + 18 and steps["reward"].tolist() == (-steps["obs.0"][:, 0]).tolist()


def test_a_termination_with_no_observation_after_it_cannot_be_relabelled():
    Path("log.csv").write_text(LOG)
    with pytest.raises(InputError, match="Add next_obs columns"):
        offbeat.dream(Slider, demos="log.csv", relabel=lambda *step: step[2][:, 0], updates=1, **SHORT)
    world = offbeat.dream(Slider, demos="log.csv", updates=1, **SHORT)
    with pytest.raises(InputError, match="began from lack it"):
        offbeat.dream(Slider, init=world, relabel=lambda *step: step[2][:, 0], updates=1, **SHORT)


def test_logged_masks_are_kept():
    def env():
        return Quiz(masks="info")

    log = offbeat.record(offbeat.dream(env, steps=4, **SHORT), env=env, episodes=6, out="log.npz")
    run = offbeat.dream(env, demos=log, updates=1, **SHORT)
    steps = replayed(run)
    assert "mask_loss" in metrics(run)[-1] and not steps["mask"][~steps["last"]].all()
    assert np.take_along_axis(steps["mask"], steps["action"].astype(int), axis=1)[~steps["last"]].all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"action_repeat": 2}, "action_repeat is 2"),
        ({"replay_size": 10, "learning_starts": 0}, "make 18 steps, but the replay buffer holds 10"),
        ({"batch_length": 50, "updates": 1}, "no sequence of 51 steps in the demonstrations"),
        ({"demos": (), "reward_column": "pay"}, "reward_column applies only with demos"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        offbeat.dream(Slider, out="run", **SHORT | {"demos": random_log(episodes=3), "steps": 4} | settings)
    assert not list(Path("run").glob("*"))
