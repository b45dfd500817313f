"""Tests whether a logged curve has changed by more than its noise.

`mean_return` is a rolling mean over the latest episodes, so neighbouring points share most of their episodes and look
far steadier than the return is. Each point is therefore modelled as the mean of a window of independent episodes. That
gives the points' covariance, up to the variance of one episode. That variance is estimated from second differences,
which a linear trend does not affect.
"""

from dataclasses import dataclass

import numpy as np

from offbeat.runs.metrics import Curve

WINDOW_EPISODES = 20
"""The episodes in a rolling mean. There are more if more have ended since the previous point."""
MIN_POINTS = 6
MIN_RELATIVE_CHANGE = 0.001
"""A smaller change, relative to the curve's level, is negligible however steady the curve is."""

_MAX_POINTS = 300
_MAX_SEGMENTS = 20
# In standard errors. They allow for multiple comparisons: a few spans are tried, and a peak is the best of many.
_CHANGE_Z_THRESHOLD = 3.0
_PEAK_Z_THRESHOLD = 4.0
_MAX_INDEPENDENT_VARIOGRAM_GROWTH = 1.5
_EPSILON = 1e-24
# The mean of the lowest three quarters of a chi-square distribution with one degree of freedom.
_TRIMMED_CHI_SQUARE_MEAN = 0.369


@dataclass(frozen=True)
class Change:
    """The difference between a curve's means over an earlier and a later span."""

    before: float
    after: float
    noise: float
    """The largest difference that noise alone could plausibly make."""
    step_before: float
    """The step at the middle of the earlier span."""

    @property
    def is_negligible(self) -> bool:
        return abs(self.after - self.before) <= MIN_RELATIVE_CHANGE * max(abs(self.before), abs(self.after))

    @property
    def is_rise(self) -> bool:
        return self.after - self.before > self.noise and not self.is_negligible

    @property
    def is_fall(self) -> bool:
        return self.before - self.after > self.noise and not self.is_negligible


@dataclass(frozen=True)
class Trend:
    """The changes that summarise a curve."""

    overall: Change
    """From the start to the end."""
    recent: Change
    """Over about the last third."""
    to_peak: Change
    from_peak: Change
    minimum: float
    """The lowest mean over a segment."""


def estimate_trend(curve: Curve, episodes: np.ndarray | None) -> Trend | None:
    """Summarise a curve of rolling means, or return None if it has too few points to estimate its noise.

    `episodes` has, for each point, the number of episodes that had ended by then. Without it, the overlap between the
    points' windows is estimated from the curve.
    """
    steps, values = curve
    if episodes is not None:
        has_new_episodes = np.diff(np.maximum.accumulate(episodes), prepend=0) > 0  # other points repeat the last
        steps, values, episodes = steps[has_new_episodes], values[has_new_episodes], episodes[has_new_episodes]
    if len(values) < MIN_POINTS:
        return None
    if episodes is None:
        episodes = np.arange(1, len(values) + 1) * WINDOW_EPISODES / _estimate_points_per_window(values)
    model = _RollingMeanModel(steps, values, episodes)

    # A quick change shows only in short spans, and a slow one only in long spans.
    segments, quarters, tenths = model.segments, model.sliding_spans(0.25), model.sliding_spans(0.1)
    first_point, start, end = slice(0, 1), segments[0], segments[-1]
    best_segment, best_quarter = max(segments, key=model.mean), max(quarters, key=model.mean)

    overall = [(start, end), (quarters[0], quarters[-1]), (first_point, quarters[-1])]
    recent = [(tenths[len(tenths) * 2 // 3], tenths[-1])]
    to_peak = [(start, best_segment), (start, best_quarter), (first_point, best_quarter)]
    from_peak = [(best_segment, end), (best_quarter, end), (best_quarter, quarters[-1])]
    return Trend(
        overall=model.first_significant_change(overall, _CHANGE_Z_THRESHOLD),
        recent=model.first_significant_change(recent, _CHANGE_Z_THRESHOLD),
        to_peak=model.first_significant_change(to_peak, _PEAK_Z_THRESHOLD),
        from_peak=model.first_significant_change(from_peak, _PEAK_Z_THRESHOLD),
        minimum=min(map(model.mean, segments)),
    )


def _estimate_points_per_window(values: np.ndarray) -> float:
    """Estimate the rolling window's length from the variogram: the mean squared second difference at each lag.

    For independent points the variogram is flat. For a rolling mean it grows until the lag is the window's length.
    """
    if values[0] == values[-1] and np.mean(values == values[0]) > 0.5:
        return WINDOW_EPISODES  # flat but for a few bumps, each of which may be one lucky episode
    values = values / (np.abs(values).max() or 1.0)

    def mean_squared_second_difference(lag: int) -> float:
        second_differences = values[2 * lag :] - 2 * values[lag:-lag] + values[: -2 * lag]
        return _robust_mean(second_differences**2) + _EPSILON

    max_lag = min(WINDOW_EPISODES, len(values) // 3)
    variogram = np.array([mean_squared_second_difference(lag) for lag in range(1, max_lag + 1)])
    if variogram[1:3].mean() < _MAX_INDEPENDENT_VARIOGRAM_GROWTH * variogram[0]:
        return 1
    is_past_peak = variogram < 0.5 * np.maximum.accumulate(variogram)
    if is_past_peak.any():
        return 1 + int(variogram[: is_past_peak.argmax()].argmax())
    if max_lag < WINDOW_EPISODES:
        return WINDOW_EPISODES
    # The variogram levels off at about 1.5 times the window's length. Too long a window is the safer error.
    return min(WINDOW_EPISODES, variogram.max() / variogram[0])


class _RollingMeanModel:
    """A curve's points, evenly subsampled if they are many, with their covariance for episodes of unit variance.

    For windows A and B of episodes, cov(mean over A, mean over B) = |A and B| / (|A| |B|).
    """

    def __init__(self, steps: np.ndarray, values: np.ndarray, episodes: np.ndarray) -> None:
        count = min(len(values), _MAX_POINTS)
        indices = np.linspace(0, len(values) - 1, count).round().astype(int)
        self._scale = float(np.abs(values).max()) or 1.0  # so that no square overflows or underflows
        self._steps = steps[indices]
        self._values = values[indices] / self._scale

        sizes = np.minimum(episodes, np.maximum(WINDOW_EPISODES, np.diff(episodes, prepend=0)))
        ends, sizes = episodes[indices].astype(np.float64), sizes[indices].astype(np.float64)
        overlaps = np.minimum.outer(ends, ends) - np.maximum.outer(ends - sizes, ends - sizes)
        self._covariance = overlaps.clip(0) / np.outer(sizes, sizes)
        self._point_variances = _episode_variances(self._values, self._covariance)

        segment_count = min(count, _MAX_SEGMENTS)
        bounds = np.arange(segment_count + 1) * count // segment_count
        self.segments = [slice(bounds[index], bounds[index + 1]) for index in range(segment_count)]
        # The policy also wanders over longer times, which is noise just as a lucky episode is.
        averaging = np.array([self._averaging_weights(segment) for segment in self.segments])
        segment_variances = _episode_variances(averaging @ self._values, averaging @ self._covariance @ averaging.T)
        self._segment_variance = _robust_mean(segment_variances)

    def sliding_spans(self, fraction: float) -> list[slice]:
        """Every span of consecutive points that has this fraction of them."""
        length = max(1, round(fraction * len(self._values)))
        return [slice(start, start + length) for start in range(len(self._values) - length + 1)]

    def mean(self, span: slice) -> float:
        return float(self._values[span].mean()) * self._scale

    def first_significant_change(self, span_pairs: list[tuple[slice, slice]], z_threshold: float) -> Change:
        """The first significant change between an (earlier, later) pair of spans, or else that of the first pair.

        The first pair has the shortest spans. Long ones can blur a reversal, so they count only if it agrees.
        """
        changes = [self._change(earlier, later, z_threshold) for earlier, later in span_pairs]
        shortest = changes[0]
        for change in changes:
            if change.is_rise or change.is_fall:
                has_same_sign = (shortest.after > shortest.before) == change.is_rise
                lasting_fraction = (shortest.after - change.before) / (change.after - change.before)
                if has_same_sign and lasting_fraction > 0.5:
                    return change
        return shortest

    def _change(self, earlier: slice, later: slice, z_threshold: float) -> Change:
        earlier_weights = self._episode_std(earlier) * self._averaging_weights(earlier)
        later_weights = self._episode_std(later) * self._averaging_weights(later)
        contrast = later_weights - earlier_weights
        standard_error = np.sqrt(max(0.0, contrast @ self._covariance @ contrast))

        degrees_of_freedom = len(self._point_variances)
        t_quantile = z_threshold * (1 + (z_threshold**2 + 1) / (4 * degrees_of_freedom))  # to first order
        return Change(
            before=self.mean(earlier),
            after=self.mean(later),
            noise=float(t_quantile * standard_error) * self._scale,
            step_before=float(np.median(self._steps[earlier])),
        )

    def _averaging_weights(self, span: slice) -> np.ndarray:
        weights = np.zeros(len(self._values))
        weights[span] = 1 / (span.stop - span.start)
        return weights

    def _episode_std(self, span: slice) -> float:
        """The standard deviation of an episode's return near `span`, and no less than over the whole curve.

        With sparse rewards, one lucky episode elsewhere may be all the noise that a curve shows.
        """
        local_variance = self._point_variances[max(0, span.start - 2) : span.stop + 2].mean()
        return float(np.sqrt(max(local_variance, self._point_variances.mean(), self._segment_variance)))


def _episode_variances(values: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Estimate an episode's variance from each second difference: its square, over its variance under `covariance`."""
    unit_variances = np.diff(np.diff(covariance, 2, axis=0), 2, axis=1).diagonal()
    return np.diff(values, 2) ** 2 / unit_variances.clip(1e-300)


def _robust_mean(squares: np.ndarray) -> float:
    """The mean of squared Gaussian noise, estimated without the largest quarter, where any sudden jump lies."""
    trimmed = np.sort(squares)[: max(1, len(squares) * 3 // 4)]
    return float(min(squares.mean(), trimmed.mean() / _TRIMMED_CHI_SQUARE_MEAN))
