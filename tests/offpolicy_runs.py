"""Specs, configs and tiny runs of SAC and DQN, and environments whose true values are known."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from helpers import spec_of

from offbeat import registry
from offbeat.settings import resolve_config

TINY = {"envs": 2, "rollout_steps": 4, "batch_size": 16, "hidden": (16,), "learning_starts": 16, "progress": False}
ACTION_SPACES = {"sac": spaces.Box(-1, 1, (1,)), "dqn": spaces.Discrete(2)}
_AUTOMATIC = {"envs": 1, "rollout_steps": 4, "noise_hold": 1, "workers": 0, "replay_size": 100, "n_step": 1}
_AUTOMATIC |= {"hold_steps": 0, "learning_starts": 0, "update_ratio": 1.0, "batch_size": 8, "learning_rate": 1e-3}
_AUTOMATIC |= {"gamma": 0.9, "log_every": 1, "frames": 1, "image_size": None, "atari": False, "exploration_steps": 0}
_AUTOMATIC |= {"steps": 1000}


def tiny(algo, **settings):
    return {"algo": algo, **TINY, **({"critic_hidden": (16,)} if algo == "sac" else {}), **settings}


def off_policy_spec(observation_space, action_space, hidden=(8,), **changes):
    spec = spec_of(observation_space, action_space, hidden, "relu")
    if spec.action.n_continuous:
        return replace(spec, **{"head": "squashed_gaussian", "critic_hidden": (12, 7), "atoms": 11} | changes)
    return replace(spec, head="q_values", **changes)


def config_of(algo, spec, **settings):
    sizes = {"on_device": False, "hidden": spec.hidden, "critic_hidden": spec.critic_hidden}
    return resolve_config(registry.get_method(algo).config, _AUTOMATIC, sizes, settings)


class Corridor(gym.Env):
    """Moves one cell on at every step, whatever the action, and pays `reward`. It ends after `length` steps.

    Where that is a truncation, the last cell is the first again, so the true value is that of an endless walk.
    """

    observation_space = spaces.Box(0, 10, (1,), np.float32)

    def __init__(self, algo="dqn", terminates=False, length=3, reward=1.0):
        self.action_space, self.terminates, self.length, self.reward = ACTION_SPACES[algo], terminates, length, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        is_over = self.t == self.length
        cell = self.t if self.terminates else self.t % self.length
        return np.float32([cell]), self.reward, is_over and self.terminates, is_over and not self.terminates, {}


class Target(gym.Env):
    """One step, in raw physical units: the best force is 1,500 less the reading's excess over 1e6."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,), np.float64), spaces.Box(0, 2000, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.excess = self.np_random.uniform(0, 1000)
        return np.array([1e6 + self.excess]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.array([1e6]), -1e3 * abs(float(action[0]) - (1500 - self.excess)), True, False, {}


class Trap(gym.Env):
    """Two rooms, visited in turn and truncated after three steps. Action 0 pays 10 in the first and 1 pays 1 anywhere.

    Action 0 is illegal in the second room, where it would pay 100. `place` says where the mask is given.
    """

    action_space = spaces.Discrete(3)

    def __init__(self, place="info"):
        self.place, self.observation_space = place, spaces.Discrete(2)
        if place == "obs":
            self.observation_space = spaces.Dict(room=spaces.Discrete(2), action_mask=spaces.MultiBinary(3))
        if place == "method":
            self.action_masks = self.mask

    def mask(self):
        return np.int8([self.t % 2 == 0, 1, 1])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def step(self, action):
        assert self.mask()[action], "an illegal action"
        self.t += 1
        obs, info = self.observe()
        return obs, [10.0, 1.0, 0.0][action], False, self.t == 3, info

    def observe(self):
        obs = {"room": self.t % 2, "action_mask": self.mask()} if self.place == "obs" else self.t % 2
        return obs, {"action_mask": self.mask()} if self.place == "info" else {}


class Line(gym.Env):
    """A goal task on the integers: step left or right, at a cost of 1 until the goal is reached."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict({key: spaces.Box(-99, 99, (1,)) for key in ("achieved_goal", "desired_goal")})

    def __init__(self, ends_on_success=True, cliff=None, goals=(-4, -3, 3, 4)):
        self.ends_on_success, self.cliff, self.goals = ends_on_success, cliff, goals

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal, self.t = 0, self.np_random.choice(self.goals), 0
        return self.observe(), {}

    def step(self, action):
        self.position, self.t = self.position + 2 * int(action) - 1, self.t + 1
        obs, info = self.observe(), {"is_success": self.position == self.goal, "effort": float(action)}
        reward = float(self.compute_reward(obs["achieved_goal"], obs["desired_goal"], info))
        terminated = (info["is_success"] and self.ends_on_success) or self.position == self.cliff
        return obs, reward, terminated, self.t == 8, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(achieved_goal != desired_goal).any(axis=-1).astype(float)

    def observe(self):
        return {"achieved_goal": np.float32([self.position]), "desired_goal": np.float32([self.goal])}
