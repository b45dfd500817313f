"""The few statistics that the tests for a cause share."""

import math
from typing import NamedTuple

import numpy as np


class Fit(NamedTuple):
    """A least-squares fit on one variable."""

    slope: float
    correlation: float
    z: float
    """The correlation in standard errors, under the null hypothesis that it is 0."""


def linear_fit(x: np.ndarray, y: np.ndarray, controls: np.ndarray | None = None) -> Fit:
    """Regress y on x. With (n, k) `controls`, the slope and the correlation are the partial ones."""
    if len(x) < 3:
        return Fit(0.0, 0.0, 0.0)
    x, y = residuals(np.stack([x, y], axis=1), controls).T
    x_squares, y_squares, products = x @ x, y @ y, x @ y
    if x_squares < 1e-12 or y_squares < 1e-24:
        return Fit(0.0, 0.0, 0.0)
    correlation = float(products / math.sqrt(x_squares * y_squares))
    return Fit(float(products / x_squares), correlation, correlation * math.sqrt(len(x)))


def residuals(values: np.ndarray, controls: np.ndarray | None) -> np.ndarray:
    """What a least-squares fit on a constant and the (n, k) `controls` leaves of `values`."""
    values = values - values.mean(axis=0)
    if controls is None or not controls.shape[1]:
        return values
    controls = controls - controls.mean(axis=0)
    return values - controls @ np.linalg.lstsq(controls.T @ controls, controls.T @ values, rcond=1e-9)[0]


def z_score(values: np.ndarray) -> float:
    """The z statistic for the null hypothesis that the mean is 0: sum(x) / sqrt(sum(x^2))."""
    return float(values.sum() / math.sqrt(np.square(values).sum())) if values.any() else 0.0


def bonferroni(z_threshold: float, tests: int) -> float:
    """The threshold at which any of so many tests is about as likely to be a false positive as one was."""
    return math.sqrt(z_threshold**2 + 2 * math.log(max(1, tests)))


def robust_std(values: np.ndarray) -> float:
    """The standard deviation of a Gaussian with the same median absolute deviation."""
    return 1.4826 * float(np.median(np.abs(values - np.median(values))))


def ranks(values: np.ndarray) -> np.ndarray:
    """From 0 to 1. A correlation of ranks ignores outliers."""
    result = np.empty(len(values))
    result[np.argsort(values)] = np.linspace(0, 1, len(values))
    return result


def clustered_t(values: np.ndarray, clusters: np.ndarray) -> float:
    """The t statistic of the mean, where only the values of different clusters are independent."""
    sums = np.bincount(np.unique(clusters, return_inverse=True)[1], values)
    return float(sums.mean() * math.sqrt(len(sums) - 1) / max(sums.std(), 1e-300))


def winsorise(values: np.ndarray, fraction: float = 0.01) -> np.ndarray:
    return values.clip(*np.quantile(values, [fraction, 1 - fraction]))


def poisson_surprisal(observed: int, expected: float) -> float:
    """The Chernoff bound on -log P(X is as far from `expected`, on that side), for X ~ Poisson(expected)."""
    return (observed * math.log(observed / expected) if observed else 0.0) - observed + expected


def freedman_p_value(observed: int, probs: np.ndarray) -> float:
    """A bound on the chance of a count so far from sum(probs), where each event's probability depends on the past.

    It is Freedman's for a martingale: 2 exp(-d^2 / (2 (variance + d / 3))), where d = |observed - expected|.
    """
    distance, variance = abs(observed - probs.sum()), probs @ (1 - probs)
    return min(1.0, 2 * math.exp(-(distance**2) / (2 * (variance + distance / 3)))) if distance else 1.0
