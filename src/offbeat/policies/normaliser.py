"""Running moments, and the features that a network reads."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from offbeat.envs.layout import Layout
from offbeat.storage import Tensors

FEATURE_CLIP = 10.0
# The least standard deviation is relative to the mean, so that no unit is too small to learn from, while the
# rounding in a constant column stays near 0. The absolute one only keeps a column of zeros finite.
_LEAST_RELATIVE_STD, _LEAST_STD = 1e-12, 1e-60
_FORMAT_1_VARIANCE_FLOOR = 1e-12


@dataclass(frozen=True, eq=False)
class RunningMeanStd:
    """Mean and variance of every row seen. It is immutable: whoever holds one holds it frozen."""

    mean: np.ndarray
    var: np.ndarray
    count: int = 0
    saved_scale: np.ndarray | None = None
    """The scale in the file that this was read from, so that a stored policy acts as it did when it was saved."""

    @staticmethod
    def identity(columns: int) -> "RunningMeanStd":
        return RunningMeanStd(np.zeros(columns), np.ones(columns))

    @cached_property
    def scale(self) -> np.ndarray:
        """What each centred column is multiplied by: the reciprocal of its standard deviation."""
        if self.saved_scale is not None:
            return self.saved_scale
        return 1 / np.hypot(np.sqrt(self.var), _LEAST_RELATIVE_STD * np.abs(self.mean) + _LEAST_STD)

    def updated(self, rows: np.ndarray) -> "RunningMeanStd":
        """Merge in the moments of `rows` (n, columns), by Chan's formula."""
        total = self.count + len(rows)
        share = len(rows) / total
        rows_mean = rows.mean(axis=0)
        centred, shift = rows - rows_mean, rows_mean - self.mean
        rows_var = np.einsum("ij,ij->j", centred, centred) / len(rows)
        var = (1 - share) * self.var + share * rows_var + share * (1 - share) * shift**2
        return RunningMeanStd(self.mean + share * shift, var, total)

    def tensors(self) -> Tensors:
        return {"mean": self.mean, "var": self.var, "scale": self.scale, "count": np.array(self.count, np.int64)}

    @staticmethod
    def from_tensors(tensors: Tensors) -> "RunningMeanStd":
        scale = tensors["scale"] if "scale" in tensors else 1 / np.sqrt(tensors["var"] + _FORMAT_1_VARIANCE_FLOOR)
        return RunningMeanStd(tensors["mean"], tensors["var"], int(tensors["count"]), scale)


def features(
    layout: Layout, normaliser: RunningMeanStd | None, continuous: np.ndarray, choices: np.ndarray
) -> np.ndarray:
    """float32 (n, layout.width): the continuous columns, standardised and clipped, then one-hot choices."""
    result = np.zeros((len(continuous), layout.width), np.float32)
    if normaliser is not None:
        continuous = ((continuous - normaliser.mean) * normaliser.scale).clip(-FEATURE_CLIP, FEATURE_CLIP)
    result[:, : layout.n_continuous] = continuous
    if choices.size:
        np.put_along_axis(result, choices + layout.choice_offsets[:-1], 1.0, axis=1)
    return result
