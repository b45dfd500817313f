"""What an audit found."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offbeat.mismatch.causes import Cause
from offbeat.mismatch.diagnostics import Affected, Bin, Estimate


@dataclass(frozen=True)
class Suspect:
    sequence: int
    """Its number, from 0, among those with any unmasked token."""
    where: str
    text: str
    tokens: int
    rms_gap: float
    position: int
    """Of its largest gap, where the two sides have the values below. None stands for one that is not finite."""
    logp_train: float | None
    logp_sampler: float | None


@dataclass(frozen=True)
class Audit:
    """Its fields are the keys of `offbeat audit --json`."""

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
    """Those of them that lack a log-probability on either side, and so enter no estimate."""
    estimates: dict[str, Estimate]
    by_position: list[Bin]
    by_probability: list[Bin]
    by_step: list[Bin]
    worst: list[Suspect]
    C: float
    corrections: list[Affected]
    report: Path | None
