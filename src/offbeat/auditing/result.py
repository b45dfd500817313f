"""The result of an audit."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offbeat.mismatch.causes import Cause
from offbeat.mismatch.diagnostics import Bin, ClipFractions, Estimate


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


@dataclass(frozen=True)
class Audit:
    """The result of `offbeat.audit`. Its fields are the keys of `offbeat audit --json`."""

    cause: Cause
    is_bug: bool
    """Whether the cause is one that no importance weight repairs."""
    summary: str
    evidence: tuple[str, ...]
    remedy: str
    details: dict[str, Any]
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
