"""Returns and advantages. Time is the first axis; any others are independent environments."""

import numpy as np
from numpy.typing import ArrayLike

from offbeat.errors import InputError


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: float = 0.99,
    lam: float = 0.95,
) -> tuple[np.ndarray, np.ndarray]:
    """Generalised advantage estimates and value targets (Schulman et al., 2016), as float64.

    All arrays share one shape, (T,) or (T, N). `next_values[t]` is the value of the observation that
    step t led to: where an episode ended, its true final one, not the next episode's first.

        delta[t] = rewards[t] + gamma * next_values[t] * (1 - terminated[t]) - values[t]
        advantages[t] = delta[t] + gamma * lam * (1 - ended[t]) * advantages[t + 1]
        targets = advantages + values

    A truncated step bootstraps and a terminated one does not. Both cut the trace.
    """
    return vtrace(rewards, values, next_values, terminated, truncated, None, gamma, lam)


def vtrace(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    log_ratios: ArrayLike | None,
    gamma: float = 0.99,
    lam: float = 0.95,
) -> tuple[np.ndarray, np.ndarray]:
    """`gae` for another policy's actions (Espeholt et al., 2018). `log_ratios` are logp_train - logp_sampler.

        rho[t] = min(1, exp(log_ratios[t]))
        advantages[t] = delta[t] + gamma * lam * (1 - ended[t]) * rho[t + 1] * advantages[t + 1]
        targets = rho * advantages + values

    The paper's advantage has a leading rho[t]. It is left out, so that the caller's weight is the only one.
    """
    rewards, values, next_values = (np.asarray(x, np.float64) for x in (rewards, values, next_values))
    terminated, truncated = np.asarray(terminated, bool), np.asarray(truncated, bool)
    shapes = [x.shape for x in (rewards, values, next_values, terminated, truncated)]
    shapes += [] if log_ratios is None else [np.shape(log_ratios)]
    if len(set(shapes)) > 1 or not shapes[0]:
        raise InputError(f"The arrays must share one shape, (T,) or (T, N), but got {shapes}.")
    if not (0 <= gamma <= 1 and 0 <= lam <= 1):
        raise InputError(f"gamma and lam must be from 0 to 1, but are {gamma} and {lam}.")
    deltas = rewards + gamma * np.where(terminated, 0.0, next_values) - values
    rho = np.ones_like(values) if log_ratios is None else np.exp(np.minimum(log_ratios, 0, dtype=np.float64))
    advantages = backward_scan(deltas, np.where(terminated | truncated, 0.0, gamma * lam * np.roll(rho, -1, axis=0)))
    return advantages, rho * advantages + values


def returns_so_far(rewards: np.ndarray, ended: np.ndarray, carried: np.ndarray, gamma: float) -> np.ndarray:
    """(T, N) running sums R[t] = rewards[t] + gamma * R[t - 1], restarted after each end. R[-1] is `carried`."""
    terms, decays = rewards.copy(), np.zeros_like(rewards)
    terms[0] += gamma * carried
    decays[1:] = np.where(ended[:-1], 0.0, gamma)
    return backward_scan(terms[::-1], decays[::-1])[::-1]


def backward_scan(terms: np.ndarray, decays: np.ndarray) -> np.ndarray:
    """Solve x[t] = terms[t] + decays[t] * x[t + 1], with x[T] = 0.

    Each pass doubles how far ahead x[t] has summed, so log2(T) array operations replace a loop over time.
    """
    sums, decays = terms.copy(), decays.copy()
    reach = 1
    while reach < len(sums):
        sums[:-reach] += decays[:-reach] * sums[reach:]
        decays[:-reach] = decays[:-reach] * decays[reach:]
        reach *= 2
    return sums
