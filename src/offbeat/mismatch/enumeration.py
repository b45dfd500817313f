"""Each correction's exact bias and variance, by summing over every sequence of a small policy."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from offbeat.errors import InputError
from offbeat.mismatch.weights import MODES, importance_weights

Policy = Literal["position", "prefix"]
Reward = Literal["additive", "all_or_nothing"]

MOST_TOKENS = 2_000_000
"""Over all sequences together: V^T * T."""


@dataclass(frozen=True)
class Cost:
    mean: np.ndarray
    """(rows, V): the estimator's expectation under the sampler."""
    bias: float
    """The distance from that to the true gradient."""
    variance: float
    """Of the mean of a batch, summed over the gradient's entries."""
    mse: float
    """bias^2 + variance."""


def check_size(vocabulary: int, length: int) -> None:
    digits = length * math.log10(vocabulary)  # in logs, since the count itself could take for ever
    if digits + math.log10(length) > math.log10(MOST_TOKENS):
        raise InputError(
            f"A vocabulary of {vocabulary} and a length of {length} make about 10^{digits:.0f} sequences, too many "
            f"to enumerate. Keep vocabulary^length * length at or under {MOST_TOKENS:,}."
        )


def row_count(vocabulary: int, length: int, policy: Policy) -> int:
    """Prefixes are ordered by length, then as numbers in base V, so a shorter problem's rows come first."""
    return length if policy == "position" else (vocabulary**length - 1) // (vocabulary - 1)


def exact_costs(
    logits_train: np.ndarray,
    logits_sampler: np.ndarray,
    length: int,
    *,
    policy: Policy,
    reward: Reward,
    baseline: float,
    C: float,
    batch: int,
) -> tuple[np.ndarray, dict[str, Cost]]:
    """The gradient of the trainer's expected reward in its (rows, V) logits, and what each mode makes of it.

    Token 0 is the right one. The additive reward is the share of right tokens, and the other is 1 only
    if all are right.
    """
    vocabulary = logits_train.shape[1]
    numbers = np.arange(vocabulary**length)[:, None]
    tokens = numbers // vocabulary ** np.arange(length)[::-1] % vocabulary
    rows = np.broadcast_to(np.arange(length), tokens.shape)
    if policy == "prefix":
        rows = (vocabulary**rows - 1) // (vocabulary - 1) + numbers // vocabulary ** (length - rows)
    log_pi, log_mu = _log_softmax(logits_train), _log_softmax(logits_sampler)
    pi, logp_train, logp_sampler = np.exp(log_pi), log_pi[rows, tokens], log_mu[rows, tokens]
    rewards = (tokens == 0).mean(axis=1) if reward == "additive" else (tokens == 0).all(axis=1) * 1.0

    def summed_scores(coefficients: np.ndarray) -> np.ndarray:
        """A token's score is onehot(token) - pi in its own row, and 0 in the others."""
        cells, amounts = (rows * vocabulary + tokens).ravel(), np.broadcast_to(coefficients, rows.shape).ravel()
        totals = np.bincount(cells, amounts, pi.size).reshape(pi.shape)
        return totals - pi * totals.sum(axis=1, keepdims=True)

    gradient = summed_scores((np.exp(logp_train.sum(axis=1)) * rewards)[:, None])
    chance = np.exp(logp_sampler.sum(axis=1, keepdims=True))
    # A sequence visits each row at most once, so the squares of its scores simply add.
    squared_scores = 1 - 2 * pi[rows, tokens] + (pi**2).sum(axis=1)[rows]
    costs = {}
    for mode in MODES:
        factors = (rewards[:, None] - baseline) * importance_weights(logp_train, logp_sampler, mode, C)
        mean = summed_scores(chance * factors)
        variance = max(0.0, float((chance * factors**2 * squared_scores).sum() - (mean**2).sum())) / batch
        distance = float(np.linalg.norm(mean - gradient))
        costs[mode] = Cost(mean, distance, variance, distance**2 + variance)
    return gradient, costs


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
