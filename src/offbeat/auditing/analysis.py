"""The steps of an audit: load a dump, estimate the mismatch, diagnose its cause, and write the report."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from offbeat import storage
from offbeat.auditing.dumps import Dump, dump_from_arrays, read_dump, refuse_if_out_of_memory
from offbeat.auditing.report import Audit, WorstSequence, audit_page
from offbeat.errors import InputError, RunError
from offbeat.mismatch import diagnostics
from offbeat.mismatch.diagnosis import BUGS, Verdict, diagnose
from offbeat.redaction import redacted

_WORST_SEQUENCES_SHOWN = 5


def load_dump(source: Any, arrays: dict[str, Any]) -> Dump:
    """Load what `offbeat.audit` was given. `source` is a path, a mapping of fields, the trainer's array, or None."""
    if isinstance(source, str | os.PathLike):
        if arrays:
            raise InputError(f"Both a file and {next(iter(arrays))} are given. Audit a file, or arrays.")
        return read_dump(source)
    if isinstance(source, Mapping):
        return dump_from_arrays({**source, **arrays})

    has_one_trainer_array = (source is not None) != ("logp_train" in arrays)
    if not has_one_trainer_array or "logp_sampler" not in arrays:
        raise InputError(
            "Give a file, --server URL, or both sides' arrays, as in audit(logp_train, logp_sampler, mask)."
        )
    return dump_from_arrays({"logp_train": source, **arrays})


@refuse_if_out_of_memory
def audit_dump(
    dump: Dump, C: float, path: Path | None, strict: bool, amend: Callable[[Verdict], Verdict] | None = None
) -> Audit:
    """Audit a dump, and write its HTML report to `path` if there is one. With `strict`, a fault raises RunError.

    `amend` adds to the verdict what is known beyond the log-probabilities.
    """
    sums = diagnostics.compute_sums(dump.paired, C)
    estimates = diagnostics.compute_estimates(sums)
    verdict = diagnose(dump.paired, sums, estimates)
    if amend is not None:
        verdict = amend(verdict)

    is_bug = verdict.cause in BUGS
    result = Audit(
        cause=verdict.cause,
        is_bug=is_bug,
        summary=verdict.summary,
        evidence=verdict.evidence,
        remedy=f"This is a bug, and no importance weight repairs it. {verdict.remedy}" if is_bug else verdict.remedy,
        details=verdict.details,
        source=redacted(dump.name) if "://" in dump.name else dump.name,
        sequences=len(dump.paired.lengths),
        tokens=len(dump.paired.logp_train),
        missing_tokens=sums.missing_tokens,
        estimates=estimates,
        by_position=sums.by_position,
        by_probability=sums.by_probability,
        by_step=diagnostics.bins_by_step(sums, dump.paired.steps),
        worst=_worst_sequences(dump, sums),
        C=C,
        corrections=diagnostics.clip_fractions_by_length(sums, C),
        report=path,
    )

    if path is not None:
        storage.write_atomically(path, audit_page(result))
    if strict and is_bug:
        raise RunError(f"The audit found a bug: {result.cause}. {result.summary}", result)
    if strict and verdict.is_unexplained:
        raise RunError(f"The audit found a fault that it cannot name. {result.summary}", result)
    return result


def _worst_sequences(dump: Dump, sums: diagnostics.MismatchSums) -> list[WorstSequence]:
    worst = []
    for index in np.argsort(-sums.squared_gap, kind="stable")[:_WORST_SEQUENCES_SHOWN].tolist():
        sequence = dump.paired.take(np.array([index]))
        position = int(np.abs(sequence.log_ratio).argmax())
        worst.append(
            WorstSequence(
                sequence=index,
                where=dump.location(index),
                text=dump.preview(index),
                tokens=len(sequence.logp_train),
                rms_gap=math.sqrt(sums.squared_gap[index] / max(1, sums.scored_tokens[index])),
                position=position,
                logp_train=_finite_or_none(sequence.logp_train[position]),
                logp_sampler=_finite_or_none(sequence.logp_sampler[position]),
            )
        )
    return worst


def _finite_or_none(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
