"""Exploration noise that lasts for several steps."""

import numpy as np


def hold_probabilities(max_steps: int) -> np.ndarray:
    """For holding a draw of noise for 1 to `max_steps` steps."""
    weights = 1 / np.arange(1, max_steps + 1) ** 2
    return weights / weights.sum()


class HeldNoise:
    """Holds each draw of noise for k steps, with a probability in proportion to 1 / k^2 (Dabney et al., 2021).

    Independent draws cancel out before a slow system can respond. Each step's noise still has the same distribution.
    """

    def __init__(self, n_envs: int, max_steps: int) -> None:
        self._cumulative = hold_probabilities(max_steps).cumsum()
        self._steps_left = np.zeros(n_envs, np.int64)
        self._held: np.ndarray | np.float32 = np.float32(0)

    def hold(self, noise: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Turn independent noise, (T, N, columns), into held noise that follows on from the last call's."""
        durations = 1 + self._cumulative.searchsorted(rng.random(noise.shape[:2]))
        held = np.empty_like(noise)
        for t in range(len(noise)):
            is_new = self._steps_left == 0
            held[t] = self._held = np.where(is_new[:, None], noise[t], self._held)
            self._steps_left = np.where(is_new, durations[t], self._steps_left) - 1
        return held
