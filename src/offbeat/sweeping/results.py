"""What a finished sweep gives: its result, the winner's settings as a file for `--config`, and a page."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from markupsafe import Markup

from offbeat import storage
from offbeat.errors import RunError
from offbeat.intervals import interval95
from offbeat.pages.charts import Line, line_chart
from offbeat.pages.markup import (
    Finding,
    document,
    finding_list,
    format_count,
    format_interval,
    format_number,
    grid,
    section,
    table,
    tag,
)
from offbeat.redaction import secrets_in
from offbeat.sweeping.search import Sweep, describe_outcome, finalists, fresh_returns, winner
from offbeat.sweeping.study import importances
from offbeat.sweeping.trials import Trial
from offbeat.training.method import Range

_IMPORTANCE_NOTE = "A rough guide: each setting's share in what set the best trials apart from the rest."


@dataclass(frozen=True)
class SweepResult:
    """It can stand wherever a run's path is wanted, for the winner's trial."""

    run: Path
    settings: dict[str, Any]
    """The winner's values of the settings that were searched."""
    mean_return: float
    ci95: tuple[float, float] | None
    """Both are over the winner's fresh seeds."""
    default_return: float | None
    """The defaults' mean on those seeds."""
    summary: str
    trials: int
    config: Path
    report: Path

    def __fspath__(self) -> str:
        return str(self.run)


def write_results(sweep: Sweep, trials: Sequence[Trial], given: Mapping[str, Any]) -> SweepResult:
    """`given` holds the settings that the user fixed."""
    folder, candidates = sweep.folder, finalists(trials, sweep.config.finalists)
    best = winner(candidates)
    if not (returns := fresh_returns(best)):
        raise RunError(
            f"Every finalist of {folder.path} failed on fresh seeds: {next(iter(best.reruns.values())).error}"
        )

    settings = {**given, **best.settings}
    storage.write_atomically(folder.best_settings, _as_toml(settings).encode(), is_private=any(secrets_in(settings)))
    verdict = _verdict(best, trials[0])
    storage.write_atomically(folder.report, _page(sweep, trials, candidates, verdict))
    default_returns = fresh_returns(trials[0])
    return SweepResult(
        run=folder.run_path(best),
        settings={**sweep.defaults, **best.settings},
        mean_return=fmean(returns),
        ci95=interval95(returns),
        default_return=fmean(default_returns) if default_returns else None,
        summary=f"{verdict.title} {verdict.detail}",
        trials=len(trials),
        config=folder.best_settings,
        report=folder.report,
    )


def _as_toml(settings: Mapping[str, Any]) -> str:
    """JSON's numbers, strings and lists are TOML's too. A setting takes a mapping as JSON text, and None as "none"."""
    values = {name: json.dumps(value) if isinstance(value, dict) else value for name, value in settings.items()}
    return "".join(
        f"{name} = {json.dumps('none' if value is None else value, ensure_ascii=False)}\n"
        for name, value in values.items()
    )


def _verdict(best: Trial, defaults: Trial) -> Finding:
    returns, default_returns = fresh_returns(best), fresh_returns(defaults)
    detail = f"On {format_count(len(returns), 'fresh seed')} the mean return is {_mean(returns)}."
    if misses := sum(not outcome.is_feasible for outcome in best.reruns.values()):
        return Finding("problem", f"The cost limit was not met on {format_count(misses, 'seed')}.", detail)
    if best is defaults:
        return Finding("note", "Nothing beat the defaults.", detail)
    if len(default_returns) != len(returns) or any(outcome.score is None for outcome in defaults.reruns.values()):
        return Finding("good", f"Trial {best.number} wins, and the defaults failed or missed the limit.", detail)
    gains = [ours - theirs for ours, theirs in zip(returns, default_returns, strict=True)]
    detail += f" The gain over the defaults is {_mean(gains)}."
    if (ci95 := interval95(gains)) is not None and ci95[0] > 0:
        return Finding("good", f"Trial {best.number} beats the defaults.", detail)
    return Finding("note", f"Trial {best.number} leads, but not clearly.", detail)


def _mean(values: Sequence[float]) -> str:
    return format_interval(fmean(values), interval95(values)) if values else "failed"


def _page(sweep: Sweep, trials: Sequence[Trial], candidates: Sequence[Trial], verdict: Finding) -> bytes:
    def row(trial: Trial, *cells: str) -> list[str]:
        values = {**sweep.defaults, **trial.settings}
        return [str(trial.number or "0 (defaults)"), *cells, *(json.dumps(values[name]) for name in sweep.space)]

    outcomes = {trial.number: describe_outcome(trial.outcome) for trial in trials if trial.outcome is not None}
    finalist_rows = [row(trial, _mean(fresh_returns(trial)), outcomes[trial.number]) for trial in candidates]
    shares = importances(sweep.space, trials, sweep.defaults)
    importance_table = table(["Setting", "Importance"], [(name, f"{share:.0%}") for name, share in shares.items()])
    return document(
        sweep.source.name,
        f"A sweep of {format_count(len(trials), 'trial')}, each of {format_number(sweep.fixed['steps'])} steps.",
        finding_list([verdict]),
        section("Finalists", table(["Trial", "On fresh seeds", "In the search", *sweep.space], finalist_rows)),
        section(
            "What mattered",
            tag("p", _IMPORTANCE_NOTE if shares else "There are too few trials to rank the settings.", class_="quiet"),
            *([importance_table] if shares else []),
            grid(_scatter_charts(sweep, trials, list(shares or sweep.space))),
        ),
        section("Trials", table(["Trial", "Outcome", *sweep.space], [row(t, outcomes[t.number]) for t in trials])),
    )


def _scatter_charts(sweep: Sweep, trials: Sequence[Trial], names: Sequence[str]) -> Iterator[Markup]:
    """The return of each complete trial against each numeric setting."""
    for name in names:
        points = [
            Line(f"Trial {trial.number}", [value], [trial.outcome.score], colour=0 if trial.number else 1)
            for trial in trials
            if trial.outcome is not None and trial.outcome.score is not None
            if type(value := trial.settings.get(name, sweep.defaults[name])) in (int, float)
        ]
        if points:
            is_log = isinstance(values := sweep.space[name], Range) and values.log
            yield line_chart(
                name, "Each complete trial's return; the defaults' has its own colour.", points, name, log_x=is_log
            )
