"""How a run that began from a policy ended up against it: the record that the policy file keeps, and its words."""

import contextlib
from dataclasses import dataclass

import numpy as np

from offbeat import storage
from offbeat.errors import InputError
from offbeat.intervals import margin95, sign_test, t_test_below_zero
from offbeat.pages.markup import Finding, format_count, format_number
from offbeat.runs.folder import RunFolder

KEY = "start_comparison"
"""Its name in a policy's provenance, in a checkpoint's header and in a result's details."""

# Falling back from an equally good policy costs nothing, so the evidence may be weaker than for saying "worse".
_CHANCE_FOR_FALLING_BACK = 0.1
_CHANCE_FOR_SIGN_TEST = 0.025
# Two or three episodes that happen to agree have no spread, and so an interval of no width.
_FEWEST_FOR_A_VERDICT = 5


@dataclass(frozen=True)
class StartComparison:
    """The trained policy against the starting one, on the same seeds. The means are None under two episodes."""

    steps: int
    """The run's, when they were compared."""
    episodes: int
    start_return: float | None = None
    trained_return: float | None = None
    margin95: float | None = None
    """Half the width of Student's interval for the mean of the paired differences."""
    better: int = 0
    worse: int = 0
    """The episodes in which the trained policy scored more, and less."""
    cut_off_at: int | None = None
    """The length at which episodes were cut off, if any was."""
    keeps_start: bool = False


def compare_returns(start: np.ndarray, trained: np.ndarray, steps: int, cut_off_at: int | None) -> StartComparison:
    """`start[i]` and `trained[i]` are returns on the same seed."""
    if len(start) < 2:
        return StartComparison(steps, len(start))
    gains = trained - start
    better, worse = int((gains > 0).sum()), int((gains < 0).sum())
    # A few large swings widen the interval, and can hide a loss in nearly every episode.
    is_usually_worse = gains.mean() < 0 and sign_test(better, worse) < _CHANCE_FOR_SIGN_TEST
    return StartComparison(
        steps=steps,
        episodes=len(gains),
        start_return=float(start.mean()),
        trained_return=float(trained.mean()),
        margin95=float(margin95(gains)),
        better=better,
        worse=worse,
        cut_off_at=cut_off_at,
        keeps_start=bool(is_usually_worse or t_test_below_zero(gains) < _CHANCE_FOR_FALLING_BACK),
    )


def read_comparison(folder: RunFolder) -> StartComparison | None:
    """None if the run has made none, or its policy file cannot be read."""
    with contextlib.suppress(InputError, LookupError, TypeError):
        return StartComparison(**storage.load_tensors(folder.policy)[1]["provenance"][KEY])
    return None


def verdict(comparison: StartComparison) -> Finding:
    start, trained, margin = comparison.start_return, comparison.trained_return, comparison.margin95
    if start is None or trained is None or margin is None:
        return Finding(
            "note",
            "Too short to compare with the starting policy.",
            "Two episodes of each would take far longer than the run did. The trained policy is saved.",
        )
    gain = trained - start
    is_clear = abs(gain) > margin and comparison.episodes >= _FEWEST_FOR_A_VERDICT
    episodes = format_count(comparison.episodes, "paired episode")
    if comparison.cut_off_at is not None:
        episodes += f" of at most {comparison.cut_off_at:,} steps"
    detail = (
        f"On {episodes} it scored {format_number(trained)} against {format_number(start)}, a difference of "
        f"{format_number(gain)} ± {format_number(margin)}: better in {comparison.better:,}, worse in "
        f"{comparison.worse:,}."
    )
    if comparison.keeps_start:
        title = f"The trained policy {'is' if is_clear else 'may be'} worse than the starting policy."
        return Finding("problem", title, f"{detail} So the starting policy is the one saved.")
    if is_clear:
        return Finding("good", "The trained policy beats the starting policy.", detail)
    if comparison.episodes < _FEWEST_FOR_A_VERDICT:
        return Finding("note", "Too few episodes to tell the trained policy from the starting policy.", detail)
    return Finding("note", "No clear difference between the trained policy and the starting policy.", detail)
