"""Agents that share one policy, and come and go."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from helpers import SMALL, assert_same_weights, metrics
from offpolicy_runs import tiny
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

import offbeat


class Shifts(ParallelEnv):
    """Each agent is paid for repeating its own cue, 1 or 2, during its shift. One never comes."""

    metadata, render_mode = {"name": "shifts"}, None
    SHIFTS = {"early": range(3), "late": range(2, 6), "never": range(0)}  # noqa: RUF012

    def __init__(self, terminates=True):
        self.possible_agents, self.terminates, self.rng = list(self.SHIFTS), terminates, None

    def observation_space(self, agent):
        return spaces.Discrete(2, start=1)

    def action_space(self, agent):
        return spaces.Discrete(2, start=1)

    def reset(self, seed=None, options=None):
        self.rng, self.t, self.agents = self.rng if seed is None else np.random.default_rng(seed), 0, ["early"]
        return self.observe(self.agents), {"early": {}}

    def step(self, actions):
        assert list(actions) == self.agents
        rewards = {agent: float(action == self.cues[agent]) for agent, action in actions.items()}
        self.t += 1
        self.agents = [agent for agent, shift in self.SHIFTS.items() if self.t in shift]
        seen = list(dict.fromkeys([*actions, *self.agents]))
        terminated, truncated = (
            {a: a not in self.agents and self.terminates == x for a in seen} for x in (True, False)
        )
        return self.observe(seen), rewards, terminated, truncated, {agent: {"t": self.t} for agent in seen}

    def observe(self, agents):
        self.cues = {agent: int(self.rng.integers(1, 3)) for agent in agents}
        return dict(self.cues)


@pytest.mark.parametrize(
    "settings",
    [{"learning_rate": 3e-3, "progress": False}, tiny("dqn", learning_rate=5e-3, gamma=0.5)],
    ids=["ppo", "dqn"],
)
def test_one_policy_learns_for_every_agent(settings):
    result = offbeat.train(Shifts, steps=3000, **settings)
    assert result.mean_return == 3.5
    assert metrics(result)[-1]["mean_length"] == pytest.approx(3.5, abs=0.3)
    assert [offbeat.load(result).act(cue) for cue in (1, 2)] == [1, 2]


def test_an_agent_that_is_truncated_bootstraps_and_an_absent_one_adds_nothing():
    settings = tiny("dqn", steps=3000, gamma=0.5, n_step=1, learning_rate=5e-3, tau=0.1, update_ratio=1)
    assert offbeat.load(offbeat.train(partial(Shifts, False), **settings)).value(1) == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("more", [{}, {"memory": "gru"}, {"frames": 2}])
def test_only_the_steps_of_present_agents_count(more):
    run = offbeat.train(Shifts, steps=100, **SMALL | {"envs": 3, "rollout_steps": 12} | more)
    assert metrics(run)[0]["steps"] == 14 and metrics(run)[0]["episodes"] == 4


def test_workers_take_whole_copies():
    runs = [offbeat.train(Shifts, steps=200, workers=n, **SMALL | {"envs": 8}) for n in (0, 2)]
    assert_same_weights(*(offbeat.load(run).weights for run in runs))


def test_an_episodes_return_is_the_mean_over_its_agents():
    result = offbeat.evaluate(lambda cue: cue, env=Shifts(), episodes=3, info_keys="t")
    assert result.returns == (3.5, 3.5, 3.5) and result.info["t"].final == 4.5
    assert offbeat.evaluate(lambda cue: cue, env=Shifts, max_episode_steps=4).mean_return == 2.5
    assert offbeat.record(lambda cue: cue, env=Shifts, episodes=2, out="shifts.csv").steps == 14


class Unlike(Shifts):
    def action_space(self, agent):
        return spaces.Discrete(len(agent))


@pytest.mark.parametrize(
    ("env", "message"), [(Unlike, "action_space of 'early'"), (lambda: parallel_to_aec(Shifts()), "parallel_env")]
)
def test_what_cannot_share_a_policy_is_refused(env, message):
    with pytest.raises(offbeat.InputError, match=message):
        offbeat.train(env)
