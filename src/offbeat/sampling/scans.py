"""Discounted sums over the time axis of a rollout, without a loop over its steps."""

from typing import Any, TypeVar

import numpy as np

Array = TypeVar("Array", bound=Any)


def running_returns(rewards: np.ndarray, done: np.ndarray, initial: np.ndarray, gamma: float) -> np.ndarray:
    """(T, N) sums R[t] = rewards[t] + gamma * R[t - 1], restarted after each episode. `initial` is R before step 0."""
    terms, decays = rewards.copy(), np.zeros_like(rewards)
    terms[0] += gamma * initial
    decays[1:] = np.where(done[:-1], 0.0, gamma)
    return backward_scan(terms[::-1], decays[::-1])[::-1]


def backward_scan(terms: Array, decays: Array) -> Array:
    """Solve x[t] = terms[t] + decays[t] * x[t + 1], with x[T] = 0, in NumPy or torch.

    Each pass doubles how far ahead x[t] has summed, so log2(T) array operations replace a loop over time.
    """
    sums, decays = terms * 1, decays * 1  # copies
    stride = 1
    while stride < len(sums):
        sums[:-stride] += decays[:-stride] * sums[stride:]
        decays[:-stride] = decays[:-stride] * decays[stride:]
        stride *= 2
    return sums
