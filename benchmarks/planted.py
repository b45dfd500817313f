"""Paired log-probabilities with one planted cause, drawn from a bank of next-token distributions.

`audit_accuracy.py` fills the bank from real models, and the tests from a synthetic one.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

CAUSES = ("match", "drift", "temperature", "truncation", "shift", "placeholder", "misaligned")


@dataclass(frozen=True)
class Bank:
    logits: np.ndarray
    """(rows, entries): the trainer's, for consecutive positions of some texts."""
    counts: np.ndarray
    """(entries,): how many tokens of the vocabulary each entry stands for."""
    honest: dict[str, np.ndarray]
    """Other samplers' logits for the same rows. "float32" differs by rounding, and "bfloat16" is the usual noise."""


@dataclass(frozen=True)
class Case:
    how: str
    logp_train: list[np.ndarray]
    logp_sampler: list[np.ndarray]


def synthetic_bank(rng: np.random.Generator, rows: int = 3000, entries: int = 200) -> Bank:
    """Zipf's law, with an exponent and a lead for the first token that vary from row to row."""
    logits = 20 - rng.uniform(1.0, 2.6, (rows, 1)) * np.log(np.arange(1, entries + 1))
    logits += rng.normal(0, 0.4, logits.shape)
    logits[:, 0] += rng.exponential(1.5, rows) * (rng.random(rows) < 0.5) * 2
    noise = {"float32": 2e-6, "bfloat16": 0.03, "small noise": 0.1, "noise": 0.3, "large noise": 1.0}
    honest = {name: logits + rng.normal(0, size, logits.shape) for name, size in noise.items()}
    honest["rare outliers"] = np.where(rng.random((rows, 1)) < 0.03, honest["large noise"], honest["bfloat16"])
    return Bank(logits, np.ones(entries), honest)


def plant(cause: str, bank: Bank, rng: np.random.Generator, sequences: int = 48) -> Case:
    """Sequences of 16 to 64 tokens. A bug comes on top of bfloat16's noise."""
    lengths = rng.integers(16, 65, sequences)
    starts = rng.integers(len(bank.logits) - 65, size=sequences)
    rows = np.concatenate([start + np.arange(length) for start, length in zip(starts, lengths, strict=True)])
    drifting = sorted(bank.honest.keys() - {"float32"})
    source = {"match": "float32", "drift": str(rng.choice(drifting))}.get(cause, "bfloat16")
    shared = float(rng.choice([1.0, 1.0, 0.7]))  # a temperature that both sides apply is no fault
    train, sampler = bank.logits[rows] / shared, bank.honest[source][rows] / shared
    how, drawn_from = source, sampler

    if cause == "temperature":
        temperature, is_reported = float(rng.choice([0.6, 0.8, 0.9, 0.95, 1.05, 1.1, 1.3])), rng.random() < 0.5
        how, drawn_from = (
            f"{temperature}, left out by the {'trainer' if is_reported else 'sampler'}",
            sampler / temperature,
        )
        train, sampler = (train, drawn_from) if is_reported else (train / temperature, sampler)
    elif cause == "truncation":
        how = str(
            rng.choice(["top-p 0.8", "top-p 0.9", "top-p 0.95", "top-p 0.98", "top-k 10", "top-k 50", "min-p 0.05"])
        )
        sampler = drawn_from = _truncated(sampler, bank.counts, how)

    cumulative = (np.exp(_log_softmax(drawn_from, bank.counts)) * bank.counts).cumsum(axis=1)
    tokens = (cumulative < rng.random((len(rows), 1)) * cumulative[:, -1:]).sum(axis=1)
    sides = (_log_softmax(side, bank.counts)[np.arange(len(rows)), tokens].round(6) for side in (train, sampler))
    case = Case(how, *(np.split(side, lengths.cumsum()[:-1]) for side in sides))
    return _EDITS[cause](case, rng) if cause in _EDITS else case


def _log_softmax(logits: np.ndarray, counts: np.ndarray) -> np.ndarray:
    logits = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits) @ counts)[:, None]


def _truncated(logits: np.ndarray, counts: np.ndarray, how: str) -> np.ndarray:
    rule, limit = how.split()[0], float(how.split()[1])
    order = np.argsort(-logits, axis=1)
    probabilities = np.take_along_axis(np.exp(_log_softmax(logits, counts)), order, axis=1)
    amounts = counts[order] * (probabilities if rule == "top-p" else 1)
    kept = (
        probabilities >= limit * probabilities[:, :1] if rule == "min-p" else amounts.cumsum(axis=1) - amounts < limit
    )
    return np.where(np.take_along_axis(kept, order.argsort(axis=1), axis=1), logits, -np.inf)


def _shift(case: Case, rng: np.random.Generator) -> Case:
    side = str(rng.choice(["trainer", "sampler"]))
    early, late = (slice(1, None), slice(-1)) if side == "trainer" else (slice(-1), slice(1, None))
    return Case(f"{side} ahead", [row[early] for row in case.logp_train], [row[late] for row in case.logp_sampler])


def _fill(case: Case, rng: np.random.Generator) -> Case:
    value, share = rng.choice([0.0, 0.0, 0.0, 1.0, -1.0, -100.0, np.nan]), rng.choice([0.1, 0.25, 0.6])
    rows = case.logp_sampler if rng.random() < 0.8 else case.logp_train
    for row in rows[: round(share * len(rows))]:
        start = rng.integers(len(row) - 4)
        row[start : start + rng.integers(3, 12)] = value
    return Case(f"{value} in {share:.0%} of sequences", case.logp_train, case.logp_sampler)


def _slip(case: Case, rng: np.random.Generator) -> Case:
    share, entries = rng.choice([0.06, 0.25, 0.5, 1.0]), rng.choice([1, 1, 1, 2, 5])
    for index in range(round(share * len(case.logp_train))):
        loses, keeps = (case.logp_train, case.logp_sampler)[:: rng.choice([1, -1])]
        at = rng.integers(len(loses[index]) // 5, len(loses[index]) * 3 // 5)
        loses[index], keeps[index] = np.delete(loses[index], range(at, at + entries)), keeps[index][:-entries]
    return Case(f"{entries} dropped in {share:.0%} of sequences", case.logp_train, case.logp_sampler)


_EDITS: dict[str, Callable[[Case, np.random.Generator], Case]] = {
    "shift": _shift,
    "placeholder": _fill,
    "misaligned": _slip,
}
