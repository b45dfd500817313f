"""The part of the usual Atari preprocessing that changes how a game is stepped. Its spaces stay as they are."""

from typing import Any

import gymnasium as gym
import numpy as np

FRAMES_A_STEP = 4
MOST_NOOPS = 30


class AtariSteps(gym.Wrapper):
    """Around a game with `frameskip=1`. Episodes begin with a random wait, and each action is held for four frames.

    The observation is the brighter of the last two, since games draw some objects only in every other frame.
    Gymnasium's AtariPreprocessing also shrinks it, which here is the policy's job, so that it acts on plain games.
    """

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(1, MOST_NOOPS + 1)):
            obs, _, terminated, truncated, info = self.env.step(0)
            if terminated or truncated:
                obs, info = self.env.reset(options=options)
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        frames, total = [], 0.0
        for _ in range(FRAMES_A_STEP):
            obs, reward, terminated, truncated, info = self.env.step(action)
            frames.append(obs)
            total += float(reward)
            if terminated or truncated:
                break
        return np.maximum(frames[-1], frames[-2:][0]), total, terminated, truncated, info
