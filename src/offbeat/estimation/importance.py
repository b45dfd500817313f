"""Estimators that weight logged rewards by importance ratios (Precup et al., 2000; Thomas and Brunskill, 2016).

With rho_it the product of the ratios pi / mu up to step t of episode i, and w_it = rho_it / sum_j rho_jt,

    WPDIS = sum_it gamma^t w_it r_it
    WDR   = sum_it gamma^t (w_it (r_it - Q(s_it, a_it)) + w_i,t-1 V(s_it)),   with w_i,-1 = 1 / episodes

PDIS and DR have rho / episodes for w. An episode that has ended keeps its last rho in the sum over j.
"""

from typing import NamedTuple

import numpy as np

from offbeat.mismatch.weights import importance_weights

RESAMPLES = 2000
_MIN_GROUPS, _MAX_GROUPS, _MAX_TABLE_CELLS = 50, 1000, 4_000_000


class WeightedEstimates(NamedTuple):
    samples: dict[str, np.ndarray]
    """For `pdis`, `wpdis`, `dr`, `wdr` and `logged`: the estimate, followed by one for each resample of episodes."""
    effective_episodes: float
    """The effective sample size, at the last step."""
    largest_weight: float
    """The largest of the episodes' final weights, which add up to 1."""
    mean_ratio: float
    """The mean of the episodes' final rho, which has the expectation 1 if the logger could take every action."""


def weighted_estimates(
    logp_target: np.ndarray,
    logp_sampler: np.ndarray,
    rewards: np.ndarray,
    lengths: np.ndarray,
    gamma: float,
    rng: np.random.Generator,
    values: tuple[np.ndarray, np.ndarray] | None = None,
) -> WeightedEstimates:
    """The arrays hold whole episodes end to end. The doubly robust estimators need `values`: Q(s, a) and V(s)."""
    with np.errstate(over="ignore"):
        rho = importance_weights(
            logp_target.astype(np.float64), logp_sampler.astype(np.float64), "prefix", lengths=lengths
        )
    rho = np.minimum(rho, 1e200)
    ends, longest = lengths.cumsum(), int(lengths.max())
    episode = np.arange(len(lengths)).repeat(lengths)
    time = np.arange(len(rho)) - (ends - lengths)[episode]
    discounts, final_rho = gamma ** np.arange(longest, dtype=np.float64), rho[ends - 1]

    # Random groups of episodes are as independent as episodes are, and resampling those bounds the work.
    n_groups = min(len(lengths), int(np.clip(_MAX_TABLE_CELLS // longest, _MIN_GROUPS, _MAX_GROUPS)))
    group = rng.permutation(len(lengths)) % n_groups
    n_resamples = min(RESAMPLES, max(200, 5 * _MAX_TABLE_CELLS // longest))
    counts = np.vstack([np.ones(n_groups), rng.multinomial(n_groups, np.full(n_groups, 1 / n_groups), n_resamples)])

    def sums(terms: np.ndarray, groups: np.ndarray = group[episode], times: np.ndarray = time) -> np.ndarray:
        """(1 + resamples, longest + 1): the terms' sum at each time."""
        return counts @ np.bincount(groups * (longest + 1) + times, terms, n_groups * (longest + 1)).reshape(
            n_groups, -1
        )

    n_episodes = counts @ np.bincount(group)[:, None]
    totals = (sums(rho) + sums(final_rho, group, lengths).cumsum(axis=1))[:, :-1]

    def discounted_mean(terms: np.ndarray, denominators: np.ndarray) -> np.ndarray:
        return (sums(terms)[:, :-1] / np.where(denominators > 0, denominators, np.inf)) @ discounts

    samples = {
        "logged": discounted_mean(rewards, n_episodes),
        "pdis": discounted_mean(rho * rewards, n_episodes),
        "wpdis": discounted_mean(rho * rewards, totals),
    }
    if values is not None:
        residuals, baselines = rho * (rewards - values[0]), np.where(time, np.roll(rho, 1), 1.0) * values[1]
        samples["dr"] = discounted_mean(residuals + baselines, n_episodes)
        samples["wdr"] = discounted_mean(residuals, totals) + discounted_mean(
            baselines, np.hstack([n_episodes, totals[:, :-1]])
        )

    final_weights = final_rho / (final_rho.sum() or 1)
    effective_episodes = 1 / np.square(final_weights).sum() if final_weights.any() else 0.0
    return WeightedEstimates(samples, float(effective_episodes), float(final_weights.max()), float(final_rho.mean()))
