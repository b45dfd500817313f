"""How often a policy acts where the logs have nothing to say."""

import numpy as np

from offbeat.estimation.behaviour import Behaviour
from offbeat.estimation.episodes import Episodes
from offbeat.estimation.targets import Target

_MIN_PROBABILITY = 0.005
_RANGE_SLACK = 0.05
_REFERENCE_POINTS, _NOVELTY_FACTOR = 20_000, 1.5
_MAX_STANDARD_ERRORS, _NEGLIGIBLE_SHARE = 4.0, 0.02


def share_outside(episodes: Episodes, target: Target, transitions: np.ndarray, logger: Behaviour) -> np.ndarray:
    """In these transitions' states, the target's probability of an action that `logger` would hardly ever take.

    That is an option with a tiny probability, or numbers beyond the logged range or far out in the logger's Gaussian.
    """
    layout, states = episodes.action_layout, episodes.state[transitions]
    n_continuous, actions = layout.n_continuous, target.actions[states]
    is_outside = np.zeros(actions.shape[:2], bool)
    if n_continuous:
        values, logged = actions[..., :n_continuous], episodes.actions[:, :n_continuous]
        distances = np.sqrt(np.square((values - logger.mean[:, None]) / logger.std[:, None]).mean(axis=2))
        low, high, slack = logged.min(axis=0), logged.max(axis=0), _RANGE_SLACK * np.ptp(logged, axis=0) + 1e-6
        is_outside |= (distances > 1 + 2 / np.sqrt(n_continuous)) | (
            (values < low - slack) | (values > high + slack)
        ).any(axis=2)
    for choice, (offset, size) in enumerate(
        zip(layout.choice_offsets - n_continuous, layout.choice_sizes, strict=False)
    ):
        options = offset + actions[..., n_continuous + choice].astype(np.int64)
        is_outside |= np.take_along_axis(logger.logp, options, axis=1) < np.log(min(_MIN_PROBABILITY, 0.1 / size))
    return (is_outside * target.probabilities[states]).sum(axis=1)


class NoveltyDetector:
    """Tells states and actions that are far from every logged one, by how far other logged episodes lie from those."""

    def __init__(
        self, episodes: Episodes, transitions: np.ndarray, others: np.ndarray, rng: np.random.Generator
    ) -> None:
        def sample(rows: np.ndarray, count: int) -> np.ndarray:
            rows = rng.choice(rows, min(count, len(rows)), replace=False)
            return episodes.inputs(episodes.state[rows], episodes.actions[rows])

        self._logged = sample(transitions, _REFERENCE_POINTS)
        self._limit = (
            _NOVELTY_FACTOR * np.quantile(self._distances(sample(others, _REFERENCE_POINTS // 10)), 0.99) + 0.01
        )

    def share_novel(self, inputs: np.ndarray) -> float:
        """`inputs` are as from `Episodes.inputs`."""
        return float((self._distances(inputs) > self._limit).mean()) if len(inputs) else 0.0

    def _distances(self, inputs: np.ndarray) -> np.ndarray:
        """To the nearest logged point."""
        norms = np.square(self._logged).sum(axis=1)
        parts = np.array_split(inputs, 1 + len(inputs) // 256)
        squared = [(norms - 2 * part @ self._logged.T).min(axis=1) + np.square(part).sum(axis=1) for part in parts]
        return np.sqrt(np.concatenate(squared).clip(0))


def ratio_error(logp_target: np.ndarray, logp_sampler: np.ndarray, mean_length: float) -> float:
    """The mean of the one-step ratios less 1, or 0 if that could be chance or is too small to matter.

    It is negative if the target takes actions that the logger cannot. Otherwise only wrong probabilities explain it.
    """
    ratios = np.exp(np.minimum(logp_target - logp_sampler, 50))
    # A large ratio that was never drawn leaves no trace in the variance.
    error, standard_error = (
        ratios.mean() - 1,
        np.sqrt((ratios.var() + max(1.0, ratios.max()) ** 2 / len(ratios)) / len(ratios)),
    )
    return (
        float(error)
        if abs(error) > max(_MAX_STANDARD_ERRORS * standard_error, _NEGLIGIBLE_SHARE / mean_length)
        else 0.0
    )
