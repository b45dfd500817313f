"""An audit for people: the same tables in a terminal and on a page, which also has plots."""

import json
import math
import textwrap
from collections.abc import Iterator

from markupsafe import Markup

from offbeat.auditing.result import Audit
from offbeat.mismatch.diagnostics import Bin
from offbeat.pages.charts import Line, line_chart
from offbeat.pages.markup import Finding, document, finding_list, format_number, grid, section, table, tag
from offbeat.pages.terminal import escape_controls, terminal_table

Table = tuple[str, list[str], list[list[str]]]

_MEASURES = {
    "k1": "KL, k1",
    "k2": "KL, k2",
    "k3": "KL, k3",
    "chi_square": "Chi-square, by token",
    "sequence_chi_square": "Chi-square, by sequence",
    "token_ess": "ESS, by token",
    "sequence_ess": "ESS, by sequence",
    "mean_weight": "Mean raw weight",
    "mean_gap": "Mean gap, |log w|",
}
_MOST_ROWS_IN_A_TERMINAL = 12


def format_audit(audit: Audit) -> str:
    """The verdict comes last, where it stays on the screen."""
    parts = [escape_controls(_caption(audit))]
    for title, header, rows in (_estimates(audit), *_breakdowns(audit), _corrections(audit), _worst(audit)):
        stride = math.ceil(len(rows) / _MOST_ROWS_IN_A_TERMINAL)
        title += f" (one row in {stride})" if stride > 1 else ""
        parts.append(f"{title}\n{terminal_table(header, rows[::-stride][::-1])}")
    verdict = [f"Cause: {audit.cause}. {audit.summary}", *(f"Evidence: {line}" for line in audit.evidence)]
    lines = [textwrap.fill(line, 100, subsequent_indent="  ") for line in (*verdict, f"Remedy: {audit.remedy}")]
    parts.append(
        "\n".join(
            [*lines, *_trainer_settings(audit), *([escape_controls(f"Report: {audit.report}")] if audit.report else [])]
        )
    )
    return "\n\n".join(parts)


def as_page(audit: Audit) -> bytes:
    findings = [
        Finding(
            "problem" if audit.is_bug else "good" if audit.cause == "match" else "note",
            f"{audit.cause}:",
            audit.summary,
        ),
        Finding("note", "Evidence:", " ".join(audit.evidence)),
        Finding("note", "Remedy:", audit.remedy),
    ]
    settings = [tag("pre", "\n".join(lines))] if (lines := _trainer_settings(audit)) else []
    numbers = (
        tag("details", tag("summary", f"The numbers {title.lower()}"), table(header, rows), style="margin-top: 0.6rem")
        for title, header, rows in _breakdowns(audit)
    )
    return document(
        "Sampler and trainer",
        _caption(audit),
        section("Verdict", finding_list(findings), *settings),
        section("Where the gap is", grid(_charts(audit)), *numbers),
        *(
            section(title, table(_unbroken(header), map(_unbroken, rows)))
            for title, header, rows in (_estimates(audit), _corrections(audit), _worst(audit))
        ),
    )


def _unbroken(cells: list[str]) -> list[Markup]:
    """Only long cells wrap, or a column of text would squeeze the numbers."""
    return [tag("span", cell, style=f"white-space: {'nowrap' if len(cell) < 20 else 'normal'}") for cell in cells]


def _caption(audit: Audit) -> str:
    return f"{audit.source}: {audit.tokens:,} tokens in {audit.sequences:,} sequence{'s' * (audit.sequences > 1)}"


def _trainer_settings(audit: Audit) -> list[str]:
    if "verl" not in audit.details:
        return []
    verl = " ".join(f"{key}={json.dumps(value).strip(chr(34))}" for key, value in audit.details["verl"].items())
    trl = ", ".join(f"{key}={value!r}" for key, value in audit.details["trl"].items())
    return [f"In verl: {verl}", f"In TRL: GRPOConfig({trl})"]


def _estimates(audit: Audit) -> Table:
    rows = []
    for name, label in _MEASURES.items():
        estimate = audit.estimates[name]
        interval = "n/a" if estimate.ci95 is None else " to ".join(map(format_number, estimate.ci95))
        rows.append([label, format_number(estimate.value), interval])
    return "Size of the gap", ["Measure", "Estimate", "95% interval over sequences"], rows


def _axes(audit: Audit) -> Iterator[tuple[str, list[Bin]]]:
    axes = {"position": audit.by_position, "sampler's probability": audit.by_probability, "step": audit.by_step}
    return ((name, bins) for name, bins in axes.items() if bins)


def _breakdowns(audit: Audit) -> Iterator[Table]:
    for name, bins in _axes(audit):
        rows = [
            [
                _span(own.low, own.high),
                f"{own.tokens:,}",
                *(f"{x:.3g}" for x in (own.mean_log_ratio, own.mean_gap, own.k3)),
            ]
            for own in bins
        ]
        yield f"By {name}", [name.capitalize(), "Tokens", "Mean log w", "Mean |log w|", "k3"], rows


def _corrections(audit: Audit) -> Table:
    rows = [
        [_span(own.shortest, own.longest), f"{own.sequences:,}"]
        + [f"{share:.1%}" for share in (own.token_tis, own.token_mask, own.seq_tis, own.seq_mask)]
        for own in audit.corrections
    ]
    header = ["Length", "Sequences", "token_tis clips", "token_mask drops", "seq_tis clips", "seq_mask drops"]
    return f"Tokens that each correction touches at C = {audit.C:g} (the other modes touch none)", header, rows


def _worst(audit: Audit) -> Table:
    header = ["Sequence", "Where", "Tokens", "RMS gap", "Worst at", "Trainer", "Sampler", "Text"]
    rows = [
        [
            str(own.sequence),
            own.where.removeprefix(audit.source).lstrip(", /"),
            str(own.tokens),
            f"{own.rms_gap:.3g}",
            str(own.position),
            format_number(own.logp_train),
            format_number(own.logp_sampler),
            own.text,
        ]
        for own in audit.worst
    ]
    shown = len(header) - (not any(own.text for own in audit.worst))
    return "The worst sequences, by summed squared gap", header[:shown], [row[:shown] for row in rows]


def _span(low: float, high: float) -> str:
    first, last = (f"{end:,.0f}" if end == int(end) else f"{end:.3g}" for end in (low, high))
    return first if first == last else f"{first} to {last}"


def _charts(audit: Audit) -> Iterator[Markup]:
    for name, bins in _axes(audit):
        is_probability = bins is audit.by_probability
        # A bin of a few tokens is mostly noise, and would set the scale.
        bins = [own for own in bins if own.tokens >= 10] or bins
        x = [math.sqrt(own.low * own.high) if is_probability else (own.low + own.high) / 2 for own in bins]
        lines = [
            Line("mean log w", x, [own.mean_log_ratio for own in bins]),
            Line("mean |log w|", x, [own.mean_gap for own in bins]),
        ]
        yield line_chart(f"By {name}", "Above 0, the trainer is higher.", lines, name, keyed=True, log_x=is_probability)
