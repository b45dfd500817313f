"""The steps of an audit: load a dump, estimate the mismatch, diagnose its cause, and write the report."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from offbeat import storage
from offbeat.auditing.dumps import Dump, dump_from_arrays, read_dump, refuse_if_out_of_memory
from offbeat.auditing.report import Audit, ExcerptToken, WorstSequence, audit_page
from offbeat.errors import InputError, RunError
from offbeat.mismatch import diagnostics
from offbeat.mismatch.diagnosis import diagnose
from offbeat.mismatch.findings import Finding, Verdict
from offbeat.mismatch.rollouts import UNKNOWN
from offbeat.redaction import redacted

_WORST_SEQUENCES_SHOWN = 5
_EXCERPT_TOKENS = 30  # on each side of the largest gap

Decode = Callable[[int], str]
"""From a token's id to its text."""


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
    dump: Dump,
    C: float,
    path: Path | None,
    strict: bool,
    amend: Callable[[Verdict], Verdict] | None = None,
    decode: Decode | None = None,
) -> Audit:
    """Audit a dump, and write its HTML report to `path` if there is one. With `strict`, a fault raises RunError.

    `amend` adds to the verdict what is known beyond the log-probabilities.
    """
    sums = diagnostics.compute_sums(dump.paired, C)
    estimates = diagnostics.compute_estimates(sums)
    verdict = diagnose(dump.paired, sums, estimates, dump.rollouts)
    if amend is not None:
        verdict = amend(verdict)

    findings = [finding if decode is None else _with_token_texts(finding, decode) for finding in verdict.findings]
    first, is_bug = findings[0], bool(verdict.bugs)
    result = Audit(
        cause=first.cause,
        causes=[finding.cause for finding in findings],
        is_bug=is_bug,
        summary=first.summary,
        evidence=(*first.evidence, *verdict.notes),
        remedy=f"This is a bug, and no importance weight repairs it. {first.remedy}" if is_bug else first.remedy,
        details=first.details,
        findings=findings,
        caveats=verdict.caveats,
        source=redacted(dump.name) if "://" in dump.name else dump.name,
        sequences=len(dump.paired.lengths),
        tokens=len(dump.paired.logp_train),
        missing_tokens=sums.missing_tokens,
        estimates=estimates,
        by_position=sums.by_position,
        by_probability=sums.by_probability,
        by_step=diagnostics.bins_by_step(sums, dump.paired.steps),
        worst=_worst_sequences(dump, sums, decode),
        C=C,
        corrections=diagnostics.clip_fractions_by_length(sums, C),
        report=path,
    )

    if path is not None:
        storage.write_atomically(path, audit_page(result))
    if strict and is_bug:
        raise RunError(f"The audit found a bug: {', '.join(result.causes)}. {result.summary}", result)
    if strict and verdict.is_unexplained:
        raise RunError(f"The audit found a fault that it cannot name. {result.summary}", result)
    return result


def _with_token_texts(finding: Finding, decode: Decode) -> Finding:
    texts = [f"{token} is {decode(token)!r}" for token in finding.details.get("token_ids", ())[:5]]
    return replace(finding, evidence=(*finding.evidence, f"Id {', '.join(texts)}.")) if texts else finding


def _excerpt(dump: Dump, index: int, log_ratios: np.ndarray, position: int, decode: Decode) -> list[ExcerptToken]:
    """The tokens around one of a sequence's unmasked ones."""
    ids, positions = dump.rollouts.context(index)
    all_log_ratios = np.full(len(ids), np.nan)
    all_log_ratios[positions] = log_ratios
    shown = slice(max(0, positions[position] - _EXCERPT_TOKENS), positions[position] + _EXCERPT_TOKENS + 1)
    pairs = zip(ids[shown].tolist(), all_log_ratios[shown], strict=True)
    return [ExcerptToken(decode(token), _finite_or_none(log_ratio)) for token, log_ratio in pairs if token != UNKNOWN]


def _worst_sequences(dump: Dump, sums: diagnostics.MismatchSums, decode: Decode | None) -> list[WorstSequence]:
    worst = []
    for index in np.argsort(-sums.squared_gap, kind="stable")[:_WORST_SEQUENCES_SHOWN].tolist():
        sequence = dump.paired.take(np.array([index]))
        position = int(np.abs(sequence.log_ratio).argmax())
        log_ratios = np.where(sequence.is_scored, sequence.log_ratio, np.nan)
        has_tokens = dump.rollouts.tokens is not None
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
                excerpt=_excerpt(dump, index, log_ratios, position, decode) if decode and has_tokens else [],
            )
        )
    return worst


def _finite_or_none(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
