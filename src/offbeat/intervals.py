"""Confidence intervals for means."""

import numpy as np
from numpy.typing import ArrayLike


def margin95(samples: ArrayLike) -> np.ndarray:
    """Half the width of Student's 95% interval for the mean along axis 0. NaN for a single sample."""
    from scipy.special import stdtrit

    values = np.asarray(samples, dtype=np.float64)
    count = len(values)
    if count < 2:
        return np.full(values.shape[1:], np.nan)
    return stdtrit(count - 1, 0.975) * values.std(axis=0, ddof=1) / np.sqrt(count)
