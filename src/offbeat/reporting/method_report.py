"""What a method contributes to the report, and to the terminal when its run ends."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from markupsafe import Markup

from offbeat.pages.markup import Finding, format_interval
from offbeat.reporting.final_evaluation import describe_episodes
from offbeat.reporting.groups import Group, Run
from offbeat.runs.result import Result


class ChartText(NamedTuple):
    """A chart's title, and the sentence that explains it."""

    title: str
    note: str


TRAINING_RETURN = ChartText("Return", "Recent training episodes.")


def describe_mean_return(result: Result) -> str:
    if result.mean_return is None:
        return "no episode ended"
    text = f"mean return {format_interval(result.mean_return, result.ci95)}"
    if result.ci95 is not None:
        return f"{text} on {describe_episodes(result.details['episodes'], result.details.get('cut_off_at'))}"
    return f"{text} in training" if "training_return" in result.details else text


@dataclass(frozen=True, kw_only=True)
class MethodReport:
    """A method's findings, charts and sections.

    A report must be possible without the method's optional libraries, so these functions read only the run's files.
    """

    title: str
    """The method's name, as in "PPO"."""
    findings: Callable[[Run], Iterable[Finding]] = lambda run: ()
    return_chart: Callable[[Run], ChartText | None] = lambda run: TRAINING_RETURN
    """The text for the chart of `mean_return`, or None if that is not logged during training."""
    charts: Mapping[str, ChartText] = field(default_factory=dict)
    """By metric, the text of extra charts, or text that replaces that of a common chart."""
    sections: Callable[[Run, str], Iterable[Markup]] = lambda run, title_suffix: ()
    """Extra sections about one run. On a page of several runs, the suffix for their titles names that run."""
    caveats: Callable[[Group], Iterable[str]] = lambda group: ()
    """Sentences to add wherever a group's final return is compared with another's."""
    describe_result: Callable[[Result], str] = describe_mean_return
    """The run's outcome, as a phrase that the terminal prints after the number of steps."""
