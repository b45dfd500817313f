"""The end of a warm start: compare the trained policy with the starting one, and fall back to that if it is better."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from offbeat import storage
from offbeat.envs.sources import EnvSource
from offbeat.errors import notify
from offbeat.intervals import margin95, sign_test, t_test_below_zero
from offbeat.policies.policy import Policy
from offbeat.policies.spec import PolicySpec
from offbeat.sampling.episodes import EpisodeStats
from offbeat.sampling.evaluation import evaluate_during_training
from offbeat.sampling.seeded_episodes import StepBudget, play_seeded
from offbeat.seeds import Stream, env_seed
from offbeat.storage import Tensors
from offbeat.training.progress import show_lines
from offbeat.training.runner import save_if_best
from offbeat.training.trainer import RunContext

COMPARISON_KEY = "start_comparison"
"""The comparison's name in a policy's provenance, in a checkpoint's header and in a result's details."""

# Falling back from an equally good policy costs nothing, so the t-test asks for less than it takes to say "worse".
_T_TEST_SIGNIFICANCE = 0.1
_SIGN_TEST_SIGNIFICANCE = 0.025
_MAX_EPISODES, _MAX_STEPS_FOR_A_SHORT_RUN = 100, 10_000


@dataclass(frozen=True)
class StartComparison:
    """The trained policy against the starting one, on the same seeds. With under two episodes, the means are None."""

    steps: int
    """The run's step count at the comparison."""
    episodes: int
    start_return: float | None = None
    trained_return: float | None = None
    margin95: float | None = None
    """Half the width of Student's 95% interval for the mean of the paired differences."""
    better: int = 0
    """The episodes in which the trained policy scored more."""
    worse: int = 0
    cut_off_at: int | None = None
    """The length at which episodes were truncated, if any was."""
    keeps_start: bool = False


def compare_returns(start: np.ndarray, trained: np.ndarray, steps: int, cut_off_at: int | None) -> StartComparison:
    """Test whether the trained policy is worse. `start[i]` and `trained[i]` are returns on the same seed."""
    if len(start) < 2:
        return StartComparison(steps, len(start))
    gains = trained - start
    better, worse = int((gains > 0).sum()), int((gains < 0).sum())
    # A few large swings widen the t-test's interval, and can hide a loss in nearly every episode.
    is_usually_worse = gains.mean() < 0 and sign_test(better, worse) < _SIGN_TEST_SIGNIFICANCE
    return StartComparison(
        steps=steps,
        episodes=len(gains),
        start_return=float(start.mean()),
        trained_return=float(trained.mean()),
        margin95=float(margin95(gains)),
        better=better,
        worse=worse,
        cut_off_at=cut_off_at,
        keeps_start=bool(is_usually_worse or t_test_below_zero(gains) < _T_TEST_SIGNIFICANCE),
    )


def _compare(
    start: Policy, trained: Policy, source: EnvSource, seed: int, steps: int, mean_length: float
) -> StartComparison:
    """Each policy gets a quarter of the run's steps. A short run may use twice its length, to compare at all."""
    hard_limit = max(steps // 4, min(2 * steps, _MAX_STEPS_FOR_A_SHORT_RUN))
    budget = StepBudget(soft_limit=steps // 4, hard_limit=hard_limit, enough_episodes=20, usual_length=mean_length)
    first = play_seeded(start, source, _MAX_EPISODES, seed, budget=budget)
    # The trained policy may use the hard limit to match those episodes.
    second = play_seeded(trained, source, len(first), seed, budget=replace(budget, soft_limit=hard_limit))
    first = first[: len(second)]
    cut_off_at = next((int(episode.length) for episode in first + second if episode.is_cut_off), None)
    start_returns, trained_returns = (np.array([episode.total_reward for episode in side]) for side in (first, second))
    return compare_returns(start_returns, trained_returns, steps, cut_off_at)


@dataclass(eq=False)
class Fallback:
    """The starting policy and the latest comparison with it. The checkpoint holds both, so resuming needs no more."""

    weights: Tensors
    value_scale: float | None
    compared_at: int = 0
    """The step count at which the policy to save was last chosen."""
    comparison: StartComparison | None = None
    spec: PolicySpec | None = None
    """The starting policy's, where it may differ from the trained policy's."""
    value_offset: float = 0.0

    @staticmethod
    def from_checkpoint(tensors: Tensors, header: Mapping[str, Any]) -> "Fallback | None":
        """None for a run that was not warm-started."""
        if weights := storage.without_prefix("start.", tensors):
            record = header[COMPARISON_KEY]
            comparison = None if record is None else StartComparison(**record)
            spec = PolicySpec.from_json(header["start_spec"]) if "start_spec" in header else None
            return Fallback(
                weights,
                header["start_value_scale"],
                header["settled_at"],
                comparison,
                spec,
                header.get("start_value_offset", 0.0),
            )
        # Format 1 kept only the KL penalty's reference actor, whose deterministic actions are the starting policy's.
        reference_actor = storage.without_prefix("anchor.held.", tensors)
        return Fallback(reference_actor, value_scale=None, compared_at=header["steps"]) if reference_actor else None

    def tensors(self) -> Tensors:
        return storage.with_prefix("start.", self.weights)

    def header(self) -> dict[str, Any]:
        header = {"start_value_scale": self.value_scale, "settled_at": self.compared_at, **self.comparison_record()}
        return (
            header
            if self.spec is None
            else header | {"start_spec": self.spec.to_json(), "start_value_offset": self.value_offset}
        )

    def comparison_record(self) -> dict[str, Any]:
        return {COMPARISON_KEY: None if self.comparison is None else asdict(self.comparison)}

    @property
    def keeps_start(self) -> bool:
        return self.comparison is not None and self.comparison.keeps_start

    def starting_policy(self, trained: Policy) -> Policy:
        """The starting policy, with the spaces, frozen normaliser and metadata of `trained`.

        A clone has no critic, so it gets PPO's trained one, unless that depends on the trained trunk.
        """
        value_scale, metadata = self.value_scale, trained.metadata
        if self.spec is not None:
            spec = replace(self.spec, encoder=trained.spec.encoder)
            return Policy(
                spec,
                self.weights,
                trained.normaliser,
                value_scale=value_scale,
                value_offset=self.value_offset,
                metadata=metadata,
            )
        weights = trained.weights | self.weights
        if value_scale is None and not trained.spec.has_trunk:
            weights |= {name: values for name, values in trained.weights.items() if name.startswith("critic.")}
            value_scale = trained.value_scale
        return Policy(trained.spec, weights, trained.normaliser, value_scale=value_scale, metadata=metadata)

    def save_as_best(self, trained: Policy, source: EnvSource, context: RunContext, episodes: int, seed: int) -> None:
        """Evaluate the starting policy and save it as best.safetensors, so that the best is never worse than it."""
        with context.interrupts.allowed(), context.timed("eval"):
            policy = self.starting_policy(trained)
            evaluation = evaluate_during_training(policy, source, episodes, seed)
            save_if_best(policy, context.folder, evaluation.mean_return, steps=0)

    def settle(
        self, trained: Policy, source: EnvSource, context: RunContext, seed: int, steps: int, episodes: EpisodeStats
    ) -> dict[str, Any]:
        """Choose whether the trained or the starting policy is saved, and return the comparison.

        Both are evaluated on seeds that neither training nor `offbeat eval` uses.
        """
        if self.compared_at != steps:
            if context.show_progress:
                show_lines([f"{context.folder.path}: comparing with the starting policy"])
            first_seed = env_seed(seed, Stream.SELECTION_ENVS, counter=steps)
            mean_length = episodes.metrics().get("mean_length", 0.0)
            context.has_unsaved_changes = True
            with context.interrupts.allowed():
                self.comparison = _compare(
                    self.starting_policy(trained), trained, source, first_seed, steps, mean_length
                )
                self.compared_at = steps
        if self.keeps_start:
            notify(
                f"The trained policy scored below the starting policy, so {context.folder.policy} is the "
                "starting policy."
            )
        return self.comparison_record()

    def save_better(self, trained: Policy, path: Path, steps: int) -> None:
        """Save the policy that the latest comparison chose, or the trained one if there has been none."""
        if self.keeps_start:
            self.starting_policy(trained).save(path, {"steps": 0, **self.comparison_record()})
        else:
            trained.save(path, {"steps": steps, **self.comparison_record()})

    @contextlib.contextmanager
    def note_skipped_comparison(self, current_steps: Callable[[], int]) -> Iterator[None]:
        """A signal or an error does not wait for a comparison, so add a note to it that there was none."""
        try:
            yield
        except BaseException as error:
            if current_steps() != self.compared_at:
                saved = "starting" if self.keeps_start else "trained"
                error.add_note(f"The latest policy was not compared with the starting one; the {saved} one is saved.")
            raise
