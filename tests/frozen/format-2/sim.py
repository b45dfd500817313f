import ctypes
import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def hang_if_asked():
    if Path("sleep").exists():
        time.sleep(600)
    if Path("freeze").exists():
        # As compiled code does: with the interpreter's lock held, and deaf to signals.
        ctypes.PyDLL(None).system(b"while kill -0 %d 2>/dev/null; do sleep 0.05; done" % os.getpid())


class Cue(gym.Env):
    """Pays for naming the sign of the first number."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        hang_if_asked()
        self.t, reward = self.t + 1, float(action == (self.cue[0] > 0))
        return self.observe(), reward, False, self.t == 4, {}

    def observe(self):
        self.cue = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.cue


class Pictured(Cue):
    observation_space = spaces.Box(0, 255, (16, 16), np.uint8)

    def observe(self):
        return np.full((16, 16), 127 * (1 + super().observe()[0]), np.uint8)


class Worded(Cue):
    observation_space = spaces.Text(1)

    def observe(self):
        return "ab"[int(super().observe()[0] > 0)]


def echoes(prompts, completions):
    hang_if_asked()
    return [own.count(prompt[-1]) for prompt, own in zip(prompts, completions, strict=True)]
