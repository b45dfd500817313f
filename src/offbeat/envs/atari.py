"""No-op starts and frame skipping for Atari games."""

from typing import Any

import gymnasium as gym
import numpy as np

ATARI_FRAME_SKIP = 4
ATARI_MAX_NOOPS = 30


class AtariWrapper(gym.Wrapper):
    """No-op starts, frame skipping and max-pooling (Mnih et al., 2015), for a game made with `frameskip=1`.

    Unlike Gymnasium's AtariPreprocessing, it leaves the observation space alone. The policy resizes its own input,
    so that it can also act on an unwrapped game.
    """

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(1, ATARI_MAX_NOOPS + 1)):
            obs, _, terminated, truncated, info = self.env.step(0)
            if terminated or truncated:
                obs, info = self.env.reset(options=options)
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        frames, total_reward = [], 0.0
        for _ in range(ATARI_FRAME_SKIP):
            obs, reward, terminated, truncated, info = self.env.step(action)
            frames.append(obs)
            total_reward += float(reward)
            if terminated or truncated:
                break

        # Games draw some objects only in every other frame.
        pooled = np.maximum(frames[-1], frames[-2] if len(frames) > 1 else frames[-1])
        return pooled, total_reward, terminated, truncated, info
