"""Chooses among a run's candidates by their estimated values on the held-out episodes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from statistics import NormalDist
from typing import Any

from offbeat.data.demos.dataset import OfflineDataset
from offbeat.estimation.episodes import Episodes
from offbeat.estimation.results import Estimate, Interval
from offbeat.estimation.targets import replay_policy
from offbeat.estimation.verdict import estimate_targets
from offbeat.offline_rl.learner import CANDIDATES_PER_STAGE
from offbeat.policies.policy import Policy
from offbeat.seeds import Stream, generator


@dataclass(frozen=True)
class Selection:
    index: int
    estimates: list[Estimate]
    """One for each candidate, or none if no episode was held out."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Selection":
        return Selection(stored["index"], list(map(Estimate.from_json, stored["estimates"])))

    @property
    def estimate(self) -> Estimate | None:
        return self.estimates[self.index] if self.estimates else None


def most_cautious(n_candidates: int) -> int:
    """The index of the candidate at the end of the first stage."""
    return min(CANDIDATES_PER_STAGE, n_candidates) - 1


def select(policies: Sequence[Policy], dataset: OfflineDataset, episodes: Episodes, seed: int) -> Selection:
    """Take the highest estimate less about one standard error, or without any estimate the most cautious candidate."""
    if not (episodes.is_held_out & episodes.is_whole).any():
        return Selection(most_cautious(len(policies)), [])
    rng = generator(seed, Stream.ESTIMATION)
    targets = [replay_policy(policy, dataset, episodes, rng, deterministic=True) for policy in policies]
    estimates = estimate_targets(episodes, targets, 1.0, seed)
    scores = {
        index: (estimate.difference + estimate.difference_ci95[0]) / 2
        for index, estimate in enumerate(estimates)
        if estimate.difference is not None and estimate.difference_ci95 is not None
    }
    best = max(scores, key=scores.__getitem__, default=most_cautious(len(policies)))
    return Selection(best, [_with_simultaneous_intervals(estimate, max(1, len(scores))) for estimate in estimates])


def _with_simultaneous_intervals(estimate: Estimate, count: int) -> Estimate:
    """The best of several estimates is partly luck. Bonferroni's wider intervals hold for whichever is chosen."""
    factor = NormalDist().inv_cdf(0.025 / count) / NormalDist().inv_cdf(0.025)

    def widened(centre: float | None, interval: Interval | None) -> Interval | None:
        if centre is None or interval is None:
            return None
        return centre + factor * (interval[0] - centre), centre + factor * (interval[1] - centre)

    return replace(
        estimate,
        ci95=widened(estimate.value, estimate.ci95),
        difference_ci95=widened(estimate.difference, estimate.difference_ci95),
    )
