"""Small environments whose right answers are known. Tests also name them as `toys.py:Name`."""

import os
import signal
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def toy(name):
    """The `file.py:Name` reference to one of these environments."""
    return f"{Path(__file__).resolve()}:{name}"


class Toy(gym.Env):
    """Observes its step count, pays 1 a step, and is truncated (or terminates) after `length` steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=5, terminates=False):
        self.length, self.terminates, self.lifetime = length, terminates, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        self.lifetime += 1
        reward, is_over = self.reward(action), self.t >= self.length
        return self.observe(), reward, is_over and self.terminates, is_over and not self.terminates, self.info()

    def observe(self):
        return np.array([self.t], np.float32)

    def reward(self, action):
        return 1.0

    def info(self):
        return {}


class Counter(Toy):
    """Pays the number of the step, succeeds at the last one, and reuses its observation buffer."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.buffer = np.zeros(1, np.float32)

    def observe(self):
        self.buffer[0] = self.t
        return self.buffer

    def reward(self, action):
        return float(self.t)

    def info(self):
        return {"is_success": self.t >= self.length, "twice": 2 * self.t, "words": "hello"}


class Timeless(Toy):
    """Always the same observation and a reward of 1."""

    def observe(self):
        return np.zeros(1, np.float32)


class Mimic(Toy):
    """Shows a random action inside a nested observation, and pays for copying each part of it."""

    action_space = spaces.Dict(
        dial=spaces.Box(np.float32([[10], [-300]]), np.float32([[20], [-100]])),
        rest=spaces.Tuple(
            [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3], start=[5, -7]), spaces.MultiBinary(2)]
        ),
    )
    observation_space = spaces.Tuple([spaces.Dict(wanted=action_space, note=spaces.Text(9))])

    def observe(self):
        rng = self.np_random
        dial = rng.uniform(self.action_space["dial"].low, self.action_space["dial"].high).astype(np.float32)
        rest = (
            int(rng.integers(-1, 2)),
            rng.integers([5, -7], [7, -4]),
            rng.integers(2, size=2, dtype=np.int8),
        )
        self.wanted = {"dial": dial, "rest": rest}
        return ({"wanted": self.wanted, "note": "copy this"},)

    def reward(self, action):
        """At most 1."""
        miss = np.abs(action["dial"] - self.wanted["dial"]).ravel() / [10, 200]
        hits = np.hstack(action["rest"]) == np.hstack(self.wanted["rest"])
        return float(np.mean([*(1 - 2 * miss), *hits]))


class Faulty(Toy):
    """Commits the named `fault` at step `when`, counted over all its episodes."""

    observation_space = spaces.Dict(gauge=spaces.Box(-1, 1, (3,)), gear=spaces.Discrete(2, start=1))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, fault=None, when=70, length=8):
        super().__init__(length)
        self.fault, self.when = fault, when

    def is_due(self, fault):
        return self.fault == fault and self.lifetime == self.when and self.t > 0

    def observe(self):
        gauge = np.float32([0, 0, self.t / 8])
        if self.is_due("nan"):
            gauge[2] = np.nan
        elif self.is_due("inf"):
            gauge[2] = -np.inf
        return {"gauge": gauge, "gear": 3 if self.is_due("gear") else 1}

    def reward(self, action):
        if self.is_due("raise"):
            raise ZeroDivisionError("the gearbox broke")
        if self.is_due("exit"):
            sys.exit(0)
        if self.is_due("leak"):
            self.kept = bytearray(1 << 60)
        if self.is_due("crash"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.is_due("hang"):
            print("hanging", flush=True)
            time.sleep(600)
        return np.inf if self.is_due("reward") else -float(action[0] ** 2)


class Chatty(Toy):
    """Prints to stdout when it is made, from Python and at the level of C."""

    def __init__(self):
        super().__init__()
        print("from Python")
        os.write(1, b"from C\n")


class Careless(Toy):
    """Draws its rewards from NumPy's global generator."""

    def reward(self, action):
        return np.random.normal(action)  # noqa: NPY002


class Lottery(Toy):
    """Pays pure noise."""

    def reward(self, action):
        return self.np_random.normal()


class Spaces(Toy):
    """Any spaces, with random observations. It refuses an illegal action."""

    def __init__(self, observation_space=Toy.observation_space, action_space=Toy.action_space):
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space

    def observe(self):
        return self.observation_space.sample()


class Quiz(Toy):
    """Shows one of three cues, and `delay` blank steps later pays 1 for naming it. It refuses an illegal action.

    With `masks`, one wrong answer is illegal at each step. The mask is given in the `obs`, the `info` or by a `method`.
    """

    action_space = spaces.Discrete(4, start=1)

    def __init__(self, shape=(3,), dtype="uint8", delay=0, masks=None, dead_end_at=None):
        super().__init__(delay + 1, terminates=True)
        self.masks, self.dead_end_at = masks, dead_end_at
        self.screen = spaces.Box(0, 255 if dtype == "uint8" else 1, tuple(shape), np.dtype(dtype))
        fields = {"phase": spaces.Discrete(delay + 2), "screen": self.screen}
        self.observation_space = spaces.Dict(
            fields | ({"action_mask": spaces.MultiBinary(4)} if masks == "obs" else {})
        )
        if masks == "method":
            self.action_masks = lambda: self.legal.astype(bool)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.info()

    def observe(self):
        screen = np.zeros(self.screen.shape, self.screen.dtype)
        if self.t == 0:
            self.cue = int(self.np_random.integers(3))
            axis = np.argmax(screen.shape)
            band = np.array_split(np.arange(screen.shape[axis]), 3)[self.cue]
            np.moveaxis(screen, axis, 0)[band] = self.screen.high.max()
        self.legal = np.ones(4, np.int8)
        if self.masks:
            self.legal[(self.cue + self.np_random.integers(1, 4)) % 4] = 0
            if self.t >= self.length or self.lifetime == self.dead_end_at:
                self.legal[:] = 0
        return {"phase": self.t, "screen": screen} | ({"action_mask": self.legal} if self.masks == "obs" else {})

    def reward(self, action):
        assert self.legal[action - 1], "an illegal action"
        return float(self.t == self.length and action - 1 == self.cue)

    def info(self):
        return {"action_mask": self.legal} if self.masks == "info" else {}


class Raffle(Toy):
    """Pays a prize that each reset draws, plus the action. Action 1 also uses up random numbers."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.prize = self.np_random.normal(0, 100)
        return result

    def reward(self, action):
        self.np_random.random(action)
        return self.prize + action


class Throttle(Toy):
    """Pays the action, from 0 to 10, and costs its square. Under a limit L, the best action is sqrt(L / length)."""

    action_space = spaces.Box(0, 10, (1,), np.float32)

    def reward(self, action):
        self.cost = float(action[0]) ** 2
        return float(action[0])

    def info(self):
        return {"cost": self.cost}


class Levelled(Toy):
    """Pays its `level`."""

    level = 0.0

    def reward(self, action):
        return self.level

    def raise_level(self, by):
        self.level += by
        return self.level


def always_one(obs):
    return 1


def always_zero(obs):
    return 0
