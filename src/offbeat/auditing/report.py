"""The result of an audit, and how it is shown: as text for a terminal, and as an HTML page with charts."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from markupsafe import Markup

from offbeat.mismatch.diagnostics import Bin, ClipFractions, Estimate
from offbeat.mismatch.findings import Cause, Finding
from offbeat.mismatch.groups import describe_where
from offbeat.mismatch.trainer_settings import format_trainer_settings
from offbeat.pages import markup
from offbeat.pages.charts import Line, line_chart
from offbeat.pages.markup import document, finding_list, format_count, format_number, grid, section, table, tag
from offbeat.pages.terminal import escape_controls, terminal_table

_ESTIMATE_LABELS = {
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
_MAX_TERMINAL_ROWS = 12
_MIN_TOKENS_TO_PLOT = 10  # a smaller bin is mostly noise, and would set the chart's scale


@dataclass(frozen=True)
class ExcerptToken:
    text: str
    log_ratio: float | None
    """None for a token that is masked, missing or in the prompt."""


@dataclass(frozen=True)
class WorstSequence:
    """One of the sequences with the largest sum of squared log-ratios."""

    sequence: int
    """Its index among the sequences that have an unmasked token."""
    where: str
    """Its file and line."""
    text: str
    tokens: int
    rms_gap: float
    position: int
    """The position of its largest gap."""
    logp_train: float | None
    """The trainer's value at `position`, or None if that is not finite."""
    logp_sampler: float | None
    excerpt: list[ExcerptToken]
    """The tokens around `position`, if there are ids and a tokenizer."""


@dataclass(frozen=True)
class Audit:
    """The result of `offbeat.audit`. Its fields are the keys of `offbeat audit --json`."""

    cause: Cause
    """The first of `causes`. The summary, evidence, remedy and details are of it."""
    causes: list[Cause]
    """Every cause that was found, the largest first."""
    is_bug: bool
    """Whether a cause is one that no importance weight repairs."""
    summary: str
    evidence: tuple[str, ...]
    remedy: str
    details: dict[str, Any]
    findings: list[Finding]
    """One for each of `causes`."""
    caveats: tuple[str, ...]
    """What was looked for in vain, and what could not be tested."""
    source: str
    sequences: int
    tokens: int
    missing_tokens: int
    """How many of the tokens lack a log-probability on either side, and so enter no estimate."""
    estimates: dict[str, Estimate]
    by_position: list[Bin]
    by_probability: list[Bin]
    by_step: list[Bin]
    worst: list[WorstSequence]
    C: float
    corrections: list[ClipFractions]
    report: Path | None


class _Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def format_audit(audit: Audit) -> str:
    """The audit as text for a terminal. The verdict comes last, where it stays on the screen."""
    paragraphs = [escape_controls(_caption(audit))]
    tables = [_estimates_table(audit), *_breakdown_tables(audit), _corrections_table(audit), _worst_table(audit)]
    for title, header, rows in tables:
        stride = math.ceil(len(rows) / _MAX_TERMINAL_ROWS)
        if stride > 1:
            title += f" (one row in {stride})"
            rows = rows[(len(rows) - 1) % stride :: stride]  # keeps the last row
        paragraphs.append(f"{title}\n{terminal_table(header, rows)}")

    if excerpts := [_excerpt_text(worst) for worst in audit.worst if worst.excerpt]:
        paragraphs.append("\n".join(["Their text, with the largest gaps as [token|log w]", *excerpts]))

    verdict = []
    for finding in _findings_as_shown(audit):
        verdict.append(f"Cause: {finding.cause}. {_headline(audit, finding)}")
        verdict += [*(f"Evidence: {evidence}" for evidence in finding.evidence), f"Remedy: {finding.remedy}"]
    lines = [textwrap.fill(escape_controls(line), 100, subsequent_indent="  ") for line in (*verdict, *audit.caveats)]
    lines += _format_trainer_settings(audit)
    if audit.report:
        lines.append(escape_controls(f"Report: {audit.report}"))
    return "\n\n".join([*paragraphs, "\n".join(lines)])


def audit_page(audit: Audit) -> bytes:
    """The audit as a self-contained HTML page."""
    collapsed_tables = [
        tag("details", tag("summary", f"The numbers {title.lower()}"), table(header, rows), style="margin-top: 0.6rem")
        for title, header, rows in _breakdown_tables(audit)
    ]
    table_sections = [
        section(title, table(_no_wrap_if_short(header), map(_no_wrap_if_short, rows)))
        for title, header, rows in (_estimates_table(audit), _corrections_table(audit), _worst_table(audit))
    ]
    return document(
        "Sampler and trainer",
        _caption(audit),
        _verdict_section(audit),
        section("Where the gap is", grid(_breakdown_charts(audit)), *collapsed_tables),
        *table_sections,
        *_excerpt_sections(audit),
    )


def _findings_as_shown(audit: Audit) -> list[Finding]:
    return [replace(audit.findings[0], evidence=audit.evidence, remedy=audit.remedy), *audit.findings[1:]]


def _headline(audit: Audit, finding: Finding) -> str:
    where = f" Only in {describe_where(finding.where)}." if finding.where else ""
    share = f" Its pattern accounts for {finding.share:.0%} of the squared gap." if len(audit.findings) > 1 else ""
    return finding.summary + where + share


def _excerpt_text(worst: WorstSequence) -> str:
    largest = max(abs(token.log_ratio or 0) for token in worst.excerpt)
    texts = (
        f"[{token.text}|{token.log_ratio:+.2g}]" if abs(token.log_ratio or 0) > largest / 2 else token.text
        for token in worst.excerpt
    )
    return textwrap.fill(escape_controls(f"  {worst.sequence}: {''.join(texts)}"), 100, subsequent_indent="    ")


def _excerpt_sections(audit: Audit) -> Iterator[Markup]:
    """The worst sequences as text, coloured by the gap."""
    largest = max((abs(token.log_ratio or 0) for worst in audit.worst for token in worst.excerpt), default=None)
    if largest is None:
        return

    def coloured(token: ExcerptToken) -> Markup:
        if token.log_ratio is None:
            return tag("span", token.text, class_="quiet")
        rgb, opacity = "40 120 255" if token.log_ratio > 0 else "255 120 0", abs(token.log_ratio) / max(largest, 0.1)
        style = f"background: rgb({rgb} / {0.7 * opacity:.2f})"
        return tag("span", token.text, style=style, title=f"log w = {token.log_ratio:+.3g}")

    key = "Blue where the trainer is higher, and orange where the sampler is. Grey text has no log-probabilities."
    paragraphs = (
        tag("p", tag("strong", f"{worst.sequence}: "), *map(coloured, worst.excerpt), style="white-space: pre-wrap")
        for worst in audit.worst
    )
    yield section("Their text", tag("p", key, class_="quiet"), *paragraphs)


def _verdict_section(audit: Audit) -> Markup:
    items = []
    for finding in _findings_as_shown(audit):
        level: Any = "problem" if finding.is_bug else "good" if finding.cause == "match" else "note"
        items.append(markup.Finding(level, f"{finding.cause}:", _headline(audit, finding)))
        items.append(markup.Finding("note", "Evidence:", " ".join(finding.evidence)))
        items.append(markup.Finding("note", "Remedy:", finding.remedy))
    children = [finding_list(items), tag("p", " ".join(audit.caveats), class_="quiet")]
    if settings := _format_trainer_settings(audit):
        children.append(tag("pre", "\n".join(settings)))
    return section("Verdict", *children)


def _no_wrap_if_short(cells: list[str]) -> list[Markup]:
    """Let only long cells wrap, or a column of text would squeeze the numbers."""
    return [tag("span", cell, style=f"white-space: {'nowrap' if len(cell) < 20 else 'normal'}") for cell in cells]


def _caption(audit: Audit) -> str:
    return f"{audit.source}: {audit.tokens:,} tokens in {format_count(audit.sequences, 'sequence')}"


def _format_trainer_settings(audit: Audit) -> list[str]:
    return format_trainer_settings(audit.details) if "verl" in audit.details else []


def _estimates_table(audit: Audit) -> _Table:
    rows = []
    for name, label in _ESTIMATE_LABELS.items():
        estimate = audit.estimates[name]
        interval = "n/a" if estimate.ci95 is None else " to ".join(map(format_number, estimate.ci95))
        rows.append([label, format_number(estimate.value), interval])
    return _Table("Size of the gap", ["Measure", "Estimate", "95% interval over sequences"], rows)


def _breakdowns(audit: Audit) -> dict[str, list[Bin]]:
    """The audit's non-empty lists of bins, by the name of the binned variable."""
    breakdowns = {"position": audit.by_position, "sampler's probability": audit.by_probability, "step": audit.by_step}
    return {variable: bins for variable, bins in breakdowns.items() if bins}


def _breakdown_tables(audit: Audit) -> Iterator[_Table]:
    for variable, bins in _breakdowns(audit).items():
        rows = []
        for bin_ in bins:
            means = [f"{value:.3g}" for value in (bin_.mean_log_ratio, bin_.mean_gap, bin_.k3)]
            rows.append([_format_range(bin_.low, bin_.high), f"{bin_.tokens:,}", *means])
        yield _Table(f"By {variable}", [variable.capitalize(), "Tokens", "Mean log w", "Mean |log w|", "k3"], rows)


def _breakdown_charts(audit: Audit) -> Iterator[Markup]:
    for variable, all_bins in _breakdowns(audit).items():
        log_x = all_bins is audit.by_probability
        bins = [bin_ for bin_ in all_bins if bin_.tokens >= _MIN_TOKENS_TO_PLOT] or all_bins
        centres = [math.sqrt(bin_.low * bin_.high) if log_x else (bin_.low + bin_.high) / 2 for bin_ in bins]
        lines = [
            Line("mean log w", centres, [bin_.mean_log_ratio for bin_ in bins]),
            Line("mean |log w|", centres, [bin_.mean_gap for bin_ in bins]),
        ]
        yield line_chart(f"By {variable}", "Above 0, the trainer is higher.", lines, variable, legend=True, log_x=log_x)


def _corrections_table(audit: Audit) -> _Table:
    rows = []
    for quartile in audit.corrections:
        fractions = (quartile.token_tis, quartile.token_mask, quartile.seq_tis, quartile.seq_mask)
        lengths = _format_range(quartile.shortest, quartile.longest)
        rows.append([lengths, f"{quartile.sequences:,}", *(f"{fraction:.1%}" for fraction in fractions)])
    header = ["Length", "Sequences", "token_tis clips", "token_mask drops", "seq_tis clips", "seq_mask drops"]
    return _Table(f"Tokens that each correction affects at C = {audit.C:g} (the other modes affect none)", header, rows)


def _worst_table(audit: Audit) -> _Table:
    header = ["Sequence", "Where", "Tokens", "RMS gap", "Worst at", "Trainer", "Sampler", "Text"]
    rows = [
        [
            str(worst.sequence),
            worst.where.removeprefix(audit.source).lstrip(", /"),
            str(worst.tokens),
            f"{worst.rms_gap:.3g}",
            str(worst.position),
            format_number(worst.logp_train),
            format_number(worst.logp_sampler),
            worst.text,
        ]
        for worst in audit.worst
    ]
    if not any(worst.text for worst in audit.worst):
        header, rows = header[:-1], [row[:-1] for row in rows]
    return _Table("The worst sequences, by summed squared gap", header, rows)


def _format_range(low: float, high: float) -> str:
    low_text, high_text = (f"{end:,.0f}" if end == int(end) else f"{end:.3g}" for end in (low, high))
    return low_text if low_text == high_text else f"{low_text} to {high_text}"
