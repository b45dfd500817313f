"""An audit: read, measure, diagnose, tell."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from offbeat import storage
from offbeat.auditing.dumps import Dump, dump_from_arrays, read_dump, within_memory
from offbeat.auditing.report import as_page
from offbeat.auditing.result import Audit, Suspect
from offbeat.errors import InputError, RunError
from offbeat.mismatch import diagnostics
from offbeat.mismatch.causes import BUGS, Verdict, diagnose
from offbeat.redaction import redacted

_WORST_SHOWN = 5


@within_memory
def audit_dump(
    dump: Dump, C: float, path: Path | None, strict: bool, amend: Callable[[Verdict], Verdict] = lambda own: own
) -> Audit:
    """`amend` adds what is known beyond the log-probabilities. `path` is for the report."""
    totals = diagnostics.totals_of(dump.paired, C)
    estimates = diagnostics.estimates(totals)
    verdict = amend(diagnose(dump.paired, totals, estimates))
    is_bug = verdict.cause in BUGS
    result = Audit(
        cause=verdict.cause,
        is_bug=is_bug,
        summary=verdict.summary,
        evidence=verdict.evidence,
        remedy=("This is a bug, and no importance weight repairs it. " if is_bug else "") + verdict.remedy,
        details=verdict.details,
        source=redacted(dump.name) if "://" in dump.name else dump.name,
        sequences=len(dump.paired.lengths),
        tokens=len(dump.paired.logp_train),
        missing_tokens=totals.missing_tokens,
        estimates=estimates,
        by_position=totals.by_position,
        by_probability=totals.by_probability,
        by_step=diagnostics.by_step(totals, dump.paired.steps),
        worst=_worst(dump, totals),
        C=C,
        corrections=diagnostics.affected_by_length(totals, C),
        report=path,
    )
    if path is not None:
        storage.write_atomically(path, as_page(result))
    if strict and is_bug:
        raise RunError(f"The audit found a bug: {result.cause}. {result.summary}", result)
    if strict and verdict.is_unexplained:
        raise RunError(f"The audit found a fault that it cannot name. {result.summary}", result)
    return result


def load_dump(source: Any, arrays: dict[str, Any]) -> Dump:
    if isinstance(source, str | os.PathLike):
        if arrays:
            raise InputError(f"Both a file and {next(iter(arrays))} are given. Audit a file, or arrays.")
        return read_dump(source)
    if isinstance(source, Mapping):
        return dump_from_arrays({**source, **arrays})
    if (source is None) == ("logp_train" not in arrays) or "logp_sampler" not in arrays:
        raise InputError(
            "Give a file, --server URL, or both sides' arrays, as in audit(logp_train, logp_sampler, mask)."
        )
    return dump_from_arrays({"logp_train": source, **arrays})


def _worst(dump: Dump, totals: diagnostics.Totals) -> list[Suspect]:
    paired = dump.paired
    suspects = []
    for sequence in np.argsort(-totals.squared_gap, kind="stable")[:_WORST_SHOWN].tolist():
        own = paired.take(np.array([sequence]))
        position, length = int(np.abs(own.log_ratio).argmax()), len(own.logp_train)
        values = (float(side[position]) for side in (own.logp_train, own.logp_sampler))
        train, sampler = (value if math.isfinite(value) else None for value in values)
        rms = math.sqrt(totals.squared_gap[sequence] / max(1, totals.scored[sequence]))
        suspects.append(Suspect(sequence, *dump.origin(sequence), length, rms, position, train, sampler))
    return suspects
