"""Confidence intervals and tests for means."""

import numpy as np
from numpy.typing import ArrayLike


def critical95(degrees_of_freedom: float) -> float:
    """Student's t for a two-sided 95% interval."""
    if degrees_of_freedom >= 200:  # good to 1e-4 from here, which spares the import
        return 1.959964 + 2.372 / degrees_of_freedom
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 0.975))


def margin95(samples: ArrayLike) -> np.ndarray:
    """Half the width of Student's 95% interval for the mean along axis 0. NaN for a single sample."""
    values = np.asarray(samples, dtype=np.float64)
    count = len(values)
    if count < 2:
        return np.full(values.shape[1:], np.nan)
    return critical95(count - 1) * values.std(axis=0, ddof=1) / np.sqrt(count)


def interval95(samples: ArrayLike) -> tuple[float, float] | None:
    """Student's 95% interval for the mean. None for a single sample."""
    mean, margin = float(np.mean(np.asarray(samples))), float(margin95(samples))
    return None if np.isnan(margin) else (mean - margin, mean + margin)


def wilson95(samples: ArrayLike) -> tuple[float, float]:
    """Wilson's 95% interval for the mean of values from 0 to 1. It has a width even if they are all equal.

    It takes their variance to be that of zeros and ones, which is the largest possible.
    """
    values = np.asarray(samples, dtype=np.float64)
    mean, weight = values.mean(), critical95(np.inf) ** 2 / len(values)
    centre, margin = mean + weight / 2, np.sqrt(weight * mean * (1 - mean) + weight**2 / 4)
    return max(0.0, float((centre - margin) / (1 + weight))), min(1.0, float((centre + margin) / (1 + weight)))


def difference_margin95(first: ArrayLike, second: ArrayLike) -> float:
    """Half the width of Welch's 95% interval for a difference of means. NaN if either has a single sample."""
    samples = np.asarray(first, dtype=np.float64), np.asarray(second, dtype=np.float64)
    counts = np.array([len(sample) for sample in samples])
    if counts.min() < 2:
        return np.nan
    variances = np.array([sample.var(ddof=1) for sample in samples]) / counts
    if not variances.any():
        return 0.0
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    return float(critical95(degrees_of_freedom) * np.sqrt(variances.sum()))


def t_test_below_zero(samples: ArrayLike) -> float:
    """The one-sided p-value of Student's test, for a mean under 0. It needs two samples."""
    from scipy.special import stdtr

    values = np.asarray(samples, dtype=np.float64)
    standard_error = values.std(ddof=1) / np.sqrt(len(values))
    if standard_error == 0:
        return 0.0 if values.mean() < 0 else 1.0
    return float(stdtr(len(values) - 1, values.mean() / standard_error))


def sign_test(wins: int, losses: int) -> float:
    """The one-sided p-value for so few wins: the chance of at most as many, if a fair coin decided each."""
    from scipy.special import bdtr

    return float(bdtr(wins, wins + losses, 0.5))
