"""The results of `inspect` and `estimate`, as the fields of --json and as text."""

import textwrap
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from offbeat.cli.results import Description
from offbeat.pages.markup import format_count, format_number
from offbeat.pages.terminal import escape_controls, terminal_table

if TYPE_CHECKING:
    from offbeat.data.demos.inspection import ColumnSummary, Inspection
    from offbeat.estimation.results import Estimate

_MAX_COLUMNS_SHOWN, _MAX_WORDS_SHOWN = 100, 6


def inspection(result: Any) -> Description:
    if hasattr(result, "user_texts"):
        lines = [
            f"{format_count(result.rows, 'prompt')}. The first: {result.user_texts[0]!r:.200}",
            f"Other columns: {', '.join(result.columns) or 'none'}.",
        ]
        return asdict(result), "\n".join(map(escape_controls, lines))
    rows = [[column.name, column.role, _values(column)] for column in result.columns[:_MAX_COLUMNS_SHOWN]]
    if hidden := len(result.columns) - len(rows):
        rows.append([f"and {hidden:,} more", "", "--json lists them all"])
    overview = "\n".join(map(escape_controls, _overview(result)))
    warnings = "\n".join(f"- {escape_controls(warning)}" for warning in result.warnings)
    parts = [overview, terminal_table(["Column", "Role", "Values"], rows), warnings or "Nothing looks wrong."]
    return asdict(result), "\n\n".join(parts)


def estimate(result: "Estimate") -> Description:
    from offbeat.estimation.report import conclusion, describe_method, estimator_table

    finding, (header, rows) = conclusion(result), estimator_table(result)
    paragraphs = [textwrap.fill(text, 100) for text in (f"{finding.title} {finding.detail}", describe_method(result))]
    tables = [terminal_table(header, rows)] if rows else []
    return asdict(result), "\n\n".join([*paragraphs, *tables, f"Report: {escape_controls(str(result.report))}"])


def _overview(result: "Inspection") -> list[str]:
    episodes = {
        "episodic": f"in {format_count(result.episodes, 'episode')}",
        "continuing": "of a continuing process",
        "bandit": "that are each a decision by itself",
    }[result.kind]
    counts = {"terminated": result.terminated, "truncated": result.truncated}
    ends = "".join(
        f", {count:,} {name}" for name, count in counts.items() if count is not None and result.kind == "episodic"
    )
    space = dict(result.action_space)
    action = " ".join([space.pop("type"), *(f"{key}={value}" for key, value in space.items() if key != "fields")])
    lines = [
        f"{result.format}: {format_count(result.rows, 'row')} {episodes}{ends}.",
        f"Observation of shape {tuple(result.observation_shape)}. Action: {action}, "
        f"{'with' if result.log_probabilities else 'without'} the logger's probabilities.",
    ]
    if result.returns is not None:
        mean, std, low, high = map(format_number, result.returns.values())
        lines.append(f"Return: mean {mean}, standard deviation {std}, from {low} to {high}.")
    return lines


def _values(column: "ColumnSummary") -> str:
    if column.words:
        more = len(column.words) - _MAX_WORDS_SHOWN
        return ", ".join(f"{word:.20}" for word in column.words[:_MAX_WORDS_SHOWN]) + f" and {more:,} more" * (more > 0)
    if column.low is None:
        return ""
    return f"{format_number(column.low)} to {format_number(column.high)}" + f", of shape {column.shape}" * bool(
        column.shape
    )
