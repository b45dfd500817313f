"""A change of units for the observed numbers and rewards whose changes symlog would hide.

Dreamer needs no running normaliser, since symlog suits most numbers as they are. But it keeps tiny numbers tiny, and
flattens those that are huge or far from 0. Only such a column is shifted and scaled.
"""

from dataclasses import dataclass

import numpy as np

from offbeat.storage import Tensors

# In symlog units, a column's range must be at least this, and this times the square of its distance from 0.
_NARROWEST = 0.05
_HUGE = 100.0
# A scaled column is fitted again once its range is this many times what it was.
_MOST_GROWTH = 4.0
# Smaller rewards are lost between two-hot bins, and the returns of larger ones overflow them. A small cost for
# each step, before any goal is met, is within this range.
_ORDINARY_REWARDS = (1e-3, 1e6)
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class Scaling:
    """The networks read `(x - centre) / radius`. Both are float64, with an entry for each column."""

    centre: np.ndarray
    radius: np.ndarray

    @staticmethod
    def identity(columns: int) -> "Scaling":
        return Scaling(np.zeros(columns), np.ones(columns))

    @property
    def is_scaled(self) -> np.ndarray:
        return (self.centre != 0) | (self.radius != 1)

    def apply(self, vectors: np.ndarray) -> np.ndarray:
        """To float32, but only after the shift: that type may have too few digits for the numbers as they come."""
        return ((vectors - self.centre) / self.radius).clip(-_LARGEST_FLOAT32, _LARGEST_FLOAT32).astype(np.float32)

    def undo(self, scaled: np.ndarray) -> np.ndarray:
        return scaled * self.radius + self.centre

    def fitted(self, low: np.ndarray, high: np.ndarray, *, is_untrained: bool) -> "Scaling":
        """For columns that have ranged from `low` to `high`. Each that symlog would hide is mapped to [-1, 1].

        A change of units undoes what has been learned of a column. So once the networks are trained, a column changes
        only if they cannot see it, or if it has outgrown its scaling.
        """
        centre, radius = low / 2 + high / 2, high / 2 - low / 2
        is_constant = radius == 0
        is_ordinary = np.where(is_constant, np.abs(centre) <= _HUGE, ~_is_narrow(low, high) & (radius <= _HUGE))
        is_hidden = _is_narrow(self.apply(low), self.apply(high))
        is_outgrown = self.is_scaled & (radius > _MOST_GROWTH * self.radius)
        changes = is_untrained | (is_hidden & ~is_constant) | is_outgrown
        return Scaling(
            np.where(changes, np.where(is_ordinary, 0, centre), self.centre),
            np.where(changes, np.where(is_ordinary | is_constant, 1, radius), self.radius),
        )

    def tensors(self) -> Tensors:
        """Empty for the identity."""
        return {"scaling.centre": self.centre, "scaling.radius": self.radius} if self.is_scaled.any() else {}

    @staticmethod
    def from_tensors(saved: Tensors, columns: int) -> "Scaling":
        if not any(name.startswith("scaling.") for name in saved):
            return Scaling.identity(columns)
        return Scaling(saved["scaling.centre"].reshape(columns), saved["scaling.radius"].reshape(columns))


def fitted_reward_unit(unit: float, largest: float) -> float:
    """What to divide rewards by, given the largest size of one so far. `unit` stays for as long as it serves."""
    least, most = _ORDINARY_REWARDS
    if largest == 0 or least <= largest / unit <= most:
        return unit
    return 1.0 if least <= largest <= most else largest


def _is_narrow(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    low, high = (np.sign(end) * np.log1p(np.abs(end)) for end in (low, high))
    return high - low < _NARROWEST * np.maximum(1, np.square((low + high) / 2))
