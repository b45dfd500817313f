"""Running statistics for normalising observations, and the feature vector that a network reads."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from offbeat.envs.layout import Layout
from offbeat.storage import Tensors

FEATURE_CLIP = 10.0
# The floor on the standard deviation is relative to the mean, so that no unit is too small to learn from, while the
# rounding in a constant column stays near 0. The absolute floor only keeps a column of zeros finite.
_MIN_RELATIVE_STD = 1e-12
_MIN_STD = 1e-60
_FORMAT_1_VARIANCE_FLOOR = 1e-12


@dataclass(frozen=True, eq=False)
class RunningMeanStd:
    """The running mean and variance of each column. It is immutable, so whoever holds one holds it frozen."""

    mean: np.ndarray
    var: np.ndarray
    count: int = 0
    saved_scale: np.ndarray | None = None
    """The scale in the file that this was read from, so that a stored policy acts as it did when it was saved."""

    @staticmethod
    def identity(n_columns: int) -> "RunningMeanStd":
        return RunningMeanStd(np.zeros(n_columns), np.ones(n_columns))

    @cached_property
    def scale(self) -> np.ndarray:
        """What each centred column is multiplied by: the reciprocal of its standard deviation."""
        if self.saved_scale is not None:
            return self.saved_scale
        return 1 / np.hypot(np.sqrt(self.var), _MIN_RELATIVE_STD * np.abs(self.mean) + _MIN_STD)

    def updated(self, batch: np.ndarray) -> "RunningMeanStd":
        """New statistics that also cover `batch`, (batch size, columns), by Chan's parallel formula."""
        total = self.count + len(batch)
        fraction = len(batch) / total
        batch_mean = batch.mean(axis=0)
        centred, delta = batch - batch_mean, batch_mean - self.mean
        batch_var = np.einsum("ij,ij->j", centred, centred) / len(batch)
        var = (1 - fraction) * self.var + fraction * batch_var + fraction * (1 - fraction) * delta**2
        return RunningMeanStd(self.mean + fraction * delta, var, total)

    def tensors(self) -> Tensors:
        return {"mean": self.mean, "var": self.var, "scale": self.scale, "count": np.array(self.count, np.int64)}

    @staticmethod
    def from_tensors(tensors: Tensors) -> "RunningMeanStd":
        scale = tensors["scale"] if "scale" in tensors else 1 / np.sqrt(tensors["var"] + _FORMAT_1_VARIANCE_FLOOR)
        return RunningMeanStd(tensors["mean"], tensors["var"], int(tensors["count"]), scale)


def features(
    layout: Layout, normaliser: RunningMeanStd | None, continuous: np.ndarray, discrete: np.ndarray
) -> np.ndarray:
    """The float32 (batch size, layout.width) features: normalised, clipped Box columns, then one-hot discrete ones."""
    result = np.zeros((len(continuous), layout.width), np.float32)
    if normaliser is not None:
        continuous = ((continuous - normaliser.mean) * normaliser.scale).clip(-FEATURE_CLIP, FEATURE_CLIP)
    result[:, : layout.n_continuous] = continuous
    if discrete.size:
        np.put_along_axis(result, discrete + layout.choice_offsets[:-1], 1.0, axis=1)
    return result
