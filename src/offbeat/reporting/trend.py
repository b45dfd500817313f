"""Whether a logged curve has changed by more than its noise.

`mean_return` is a mean over the latest episodes, so neighbouring rows share most of theirs, and look far steadier
than the return is. Each row is therefore modelled as the mean of a window of independent episodes. That gives the
covariance of the rows, up to the variance of one episode, which is estimated from second differences: they are
blind to a steady rise.
"""

from dataclasses import dataclass

import numpy as np

from offbeat.runs.metrics import Curve

WINDOW = 20
"""The episodes in a rolling mean, or more if more ended since the last row."""
FEWEST_ROWS = 6
SMALLEST_CHANGE = 0.001
"""As a share of the level. Anything less is of no use, however steady the curve."""

_MOST_ROWS, _STRETCHES = 300, 20
# In standard errors. A few spans are tried for each change, and a peak is the best of many.
_CHANGE_THRESHOLD, _PEAK_THRESHOLD = 3.0, 4.0
_GROWTH_OF_INDEPENDENT_ROWS = 1.5
_ROUNDING = 1e-24
# Of a standard normal's squares, over the smaller three quarters.
_MEAN_OF_SMALLER_SQUARES = 0.369


@dataclass(frozen=True)
class Change:
    """Between the means of two spans of a curve."""

    before: float
    after: float
    noise: float
    """The largest change that noise alone might make."""
    steps_before: float
    """The middle of the earlier span."""

    @property
    def is_negligible(self) -> bool:
        return abs(self.after - self.before) <= SMALLEST_CHANGE * max(abs(self.before), abs(self.after))

    @property
    def is_rise(self) -> bool:
        return self.after - self.before > self.noise and not self.is_negligible

    @property
    def is_fall(self) -> bool:
        return self.before - self.after > self.noise and not self.is_negligible


@dataclass(frozen=True)
class Trend:
    overall: Change
    """From the start to the end."""
    lately: Change
    """Over about the last third."""
    to_peak: Change
    from_peak: Change
    lowest: float


def trend_of(curve: Curve, episodes: np.ndarray | None) -> Trend | None:
    """None if there are too few rows to tell the noise by.

    `episodes` has, for each row, the number that had ended by then. Without it, the rows' overlap is estimated.
    """
    steps, values = curve
    if episodes is not None:
        is_new = np.diff(np.maximum.accumulate(episodes), prepend=0) > 0  # other rows repeat the one before
        steps, values, episodes = steps[is_new], values[is_new], episodes[is_new]
    if len(values) < FEWEST_ROWS:
        return None
    if episodes is None:
        episodes = np.arange(1, len(values) + 1) * WINDOW / _rows_in_a_window(values)
    rows = _Rows(steps, values, episodes)

    # A quick change shows only in short spans, and a slow one only in long spans.
    short, long = rows.stretches, rows.spans(share=0.25)
    first_row, start, end = slice(0, 1), short[0], short[-1]
    short_peak, long_peak = max(short, key=rows.mean), max(long, key=rows.mean)
    tenths = rows.spans(share=0.1)
    return Trend(
        overall=rows.clearest([(start, end), (long[0], long[-1]), (first_row, long[-1])], _CHANGE_THRESHOLD),
        lately=rows.clearest([(tenths[len(tenths) * 2 // 3], tenths[-1])], _CHANGE_THRESHOLD),
        to_peak=rows.clearest([(start, short_peak), (start, long_peak), (first_row, long_peak)], _PEAK_THRESHOLD),
        from_peak=rows.clearest([(short_peak, end), (long_peak, end), (long_peak, long[-1])], _PEAK_THRESHOLD),
        lowest=min(map(rows.mean, short)),
    )


def _rows_in_a_window(values: np.ndarray) -> float:
    """Estimated from how a second difference grows with its lag.

    For independent rows it does not grow. For a rolling mean it grows until the lag is the window's length.
    """
    if values[0] == values[-1] and np.mean(values == values[0]) > 0.5:
        return WINDOW  # flat but for a few bumps, each of which may be one lucky episode
    values = values / (np.abs(values).max() or 1.0)

    def roughness(lag: int) -> float:
        return _robust_mean((values[2 * lag :] - 2 * values[lag:-lag] + values[: -2 * lag]) ** 2) + _ROUNDING

    by_lag = np.array([roughness(lag) for lag in range(1, min(WINDOW, len(values) // 3) + 1)])
    if by_lag[1:3].mean() < _GROWTH_OF_INDEPENDENT_ROWS * by_lag[0]:
        return 1
    is_past_the_peak = by_lag < 0.5 * np.maximum.accumulate(by_lag)
    if is_past_the_peak.any():
        return 1 + int(by_lag[: is_past_the_peak.argmax()].argmax())
    # Its square levels off at 1.5 times the window. Too long a window is the safer error.
    return min(WINDOW, by_lag.max() / by_lag[0]) if len(by_lag) == WINDOW else WINDOW


class _Rows:
    """A curve's rows, or an even sample of them, with their covariance for episodes of unit variance."""

    def __init__(self, steps: np.ndarray, values: np.ndarray, episodes: np.ndarray) -> None:
        widths = np.minimum(episodes, np.maximum(WINDOW, np.diff(episodes, prepend=0)))
        kept = np.linspace(0, len(values) - 1, min(len(values), _MOST_ROWS)).round().astype(int)
        ends, widths = episodes[kept].astype(np.float64), widths[kept].astype(np.float64)
        overlaps = np.minimum.outer(ends, ends) - np.maximum.outer(ends - widths, ends - widths)
        self._covariance = overlaps.clip(0) / np.outer(widths, widths)
        self.unit = float(np.abs(values).max()) or 1.0  # so that no square overflows or vanishes
        self.steps, self.values = steps[kept], values[kept] / self.unit

        stretches = min(len(kept), _STRETCHES)
        cuts = np.arange(stretches + 1) * len(kept) // stretches
        self.stretches = [slice(cuts[index], cuts[index + 1]) for index in range(stretches)]
        averaging = np.array([self._weights(stretch) for stretch in self.stretches])
        self._by_row = _episode_variances(self.values, self._covariance)
        # Over longer times the policy wanders too, which is no more a finding than a lucky episode is.
        by_stretch = _episode_variances(averaging @ self.values, averaging @ self._covariance @ averaging.T)
        self._stretch_variance = _robust_mean(by_stretch)

    def spans(self, share: float) -> list[slice]:
        """Every span of consecutive rows that has this share of them."""
        length = max(1, round(share * len(self.values)))
        return [slice(first, first + length) for first in range(len(self.values) - length + 1)]

    def mean(self, span: slice) -> float:
        return float(self.values[span].mean()) * self.unit

    def clearest(self, pairs: list[tuple[slice, slice]], threshold: float) -> Change:
        """The first change that passes the noise, or else that of the first pair, which has the shortest spans.

        Long spans can blur a turn, so their change counts only if the short ones bear it out.
        """
        sharpest, *others = (self._change(earlier, later, threshold) for earlier, later in pairs)
        for change in (sharpest, *others):
            if change.is_rise or change.is_fall:
                goes_the_same_way = (sharpest.after > sharpest.before) == change.is_rise
                share_that_lasts = (sharpest.after - change.before) / (change.after - change.before)
                if goes_the_same_way and share_that_lasts > 0.5:
                    return change
        return sharpest

    def _change(self, earlier: slice, later: slice, threshold: float) -> Change:
        contrast = self._deviation(later) * self._weights(later) - self._deviation(earlier) * self._weights(earlier)
        standard_error = np.sqrt(max(0.0, contrast @ self._covariance @ contrast))
        quantile = threshold * (1 + (threshold**2 + 1) / (4 * len(self._by_row)))  # Student's, to first order
        return Change(
            before=self.mean(earlier),
            after=self.mean(later),
            noise=float(quantile * standard_error) * self.unit,
            steps_before=float(np.median(self.steps[earlier])),
        )

    def _weights(self, span: slice) -> np.ndarray:
        weights = np.zeros(len(self.values))
        weights[span] = 1 / (span.stop - span.start)
        return weights

    def _deviation(self, span: slice) -> float:
        """Of an episode there. With sparse rewards, one lucky episode is all the noise that a curve has."""
        nearby = self._by_row[max(0, span.start - 2) : span.stop + 2]
        return float(np.sqrt(max(nearby.mean(), self._by_row.mean(), self._stretch_variance)))


def _episode_variances(values: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """An estimate from each second difference: its square, over its variance for episodes of unit variance."""
    unit_variances = np.diff(np.diff(covariance, 2, axis=0), 2, axis=1).diagonal()
    return np.diff(values, 2) ** 2 / unit_variances.clip(1e-300)


def _robust_mean(squares: np.ndarray) -> float:
    """Of squared noise, judged without the largest quarter, since any sudden rise or fall is among those."""
    smaller = np.sort(squares)[: max(1, len(squares) * 3 // 4)]
    return float(min(squares.mean(), smaller.mean() / _MEAN_OF_SMALLER_SQUARES))
