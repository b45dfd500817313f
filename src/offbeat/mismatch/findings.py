"""`Finding`: one cause of a mismatch, with its evidence and its remedy.

Each test for a cause needs significance, which protects small dumps, and an effect size relative to the whole gap,
which protects large ones: there, even the slightest asymmetry in numerical noise is significant.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

Cause = Literal[
    "match",
    "drift",
    "temperature",
    "truncation",
    "penalty",
    "stale",
    "rounding",
    "shift",
    "placeholder",
    "misaligned",
    "misreported",
    "unknown",
]
Side = Literal["sampler", "trainer"]

Z_THRESHOLD = 4.5
"""The z statistic at which a single test is significant."""
MIN_TOKENS = 100


@dataclass(frozen=True)
class Finding:
    """A cause of the mismatch, explained for the user."""

    cause: Cause
    summary: str
    evidence: tuple[str, ...]
    remedy: str
    details: dict[str, Any] = field(default_factory=dict)
    share: float = 0.0
    """The fraction of the summed squared gap that this cause's pattern accounts for."""
    where: dict[str, list[Any]] = field(default_factory=dict)
    """Under "worker", "step" or "turn", the only ones that have it. A step is a [first, last] range."""
    is_bug: bool = True
    """Whether it should be fixed, rather than corrected with importance weights."""


Findings = dict[str, Finding]
"""By cause."""


def by_cause(*findings: Finding | None) -> Findings:
    return {finding.cause: finding for finding in findings if finding is not None}


@dataclass(frozen=True)
class Verdict:
    """Everything that a diagnosis found."""

    findings: tuple[Finding, ...]
    """At least one, the largest first."""
    notes: tuple[str, ...] = ()
    """Evidence that belongs to no one finding."""
    caveats: tuple[str, ...] = ()
    """What was looked for in vain, and what could not be tested."""
    is_unexplained: bool = False
    """Whether the cause is unknown although the data rule out a correct sampler and trainer."""

    @property
    def bugs(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_bug]
