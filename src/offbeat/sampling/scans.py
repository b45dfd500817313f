"""Discounted sums over the time axis of a rollout, without a loop over its steps."""

import numpy as np


def running_returns(rewards: np.ndarray, done: np.ndarray, initial: np.ndarray, gamma: float) -> np.ndarray:
    """(T, N) sums R[t] = rewards[t] + gamma * R[t - 1], restarted after each episode. `initial` is R before step 0."""
    terms, decays = rewards.copy(), np.zeros_like(rewards)
    terms[0] += gamma * initial
    decays[1:] = np.where(done[:-1], 0.0, gamma)
    return backward_scan(terms[::-1], decays[::-1])[::-1]


def backward_scan(terms: np.ndarray, decays: np.ndarray) -> np.ndarray:
    """Solve x[t] = terms[t] + decays[t] * x[t + 1], with x[T] = 0.

    Each pass doubles how far ahead x[t] has summed, so log2(T) array operations replace a loop over time.
    """
    sums, decays = terms.copy(), decays.copy()
    stride = 1
    while stride < len(sums):
        sums[:-stride] += decays[:-stride] * sums[stride:]
        decays[:-stride] = decays[:-stride] * decays[stride:]
        stride *= 2
    return sums
