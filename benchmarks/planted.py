"""Synthetic test cases for the audit: paired log-probabilities whose mismatch has one known cause.

Tokens are drawn from a bank of next-token distributions. `audit_accuracy.py` takes those from real language models, and
the tests use synthetic ones.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

CAUSES = ("match", "drift", "temperature", "truncation", "shift", "placeholder", "misaligned")


@dataclass(frozen=True)
class LogitBank:
    """Next-token logits, as a trainer and as several bug-free samplers compute them."""

    logits: np.ndarray
    """(rows, entries): the trainer's, for consecutive positions of some texts."""
    counts: np.ndarray
    """(entries,): how many tokens of the vocabulary each entry stands for."""
    sampler_logits: dict[str, np.ndarray]
    """By name, each sampler's logits for the same rows. "float32" differs by rounding; "bfloat16" is typical."""


@dataclass(frozen=True)
class Case:
    """The log-probabilities of some sequences, and how their mismatch was made."""

    description: str
    logp_train: list[np.ndarray]
    logp_sampler: list[np.ndarray]


def synthetic_bank(rng: np.random.Generator, rows: int = 3000, entries: int = 200) -> LogitBank:
    """Zipf distributions, with an exponent and a lead for the first token that vary from row to row."""
    logits = 20 - rng.uniform(1.0, 2.6, (rows, 1)) * np.log(np.arange(1, entries + 1))
    logits += rng.normal(0, 0.4, logits.shape)
    leads = 2 * rng.exponential(1.5, rows)
    logits[:, 0] += np.where(rng.random(rows) < 0.5, leads, 0)
    noise_stds = {"float32": 2e-6, "bfloat16": 0.03, "small noise": 0.1, "noise": 0.3, "large noise": 1.0}
    sampler_logits = {name: logits + rng.normal(0, std, logits.shape) for name, std in noise_stds.items()}
    sampler_logits["rare outliers"] = np.where(
        rng.random((rows, 1)) < 0.03, sampler_logits["large noise"], sampler_logits["bfloat16"]
    )
    return LogitBank(logits, np.ones(entries), sampler_logits)


def plant(cause: str, bank: LogitBank, rng: np.random.Generator, sequences: int = 48) -> Case:
    """Draw sequences of 16 to 64 tokens whose mismatch has this cause. A bug comes on top of bfloat16's noise."""
    lengths = rng.integers(16, 65, sequences)
    starts = rng.integers(len(bank.logits) - 65, size=sequences)
    rows = np.concatenate([start + np.arange(length) for start, length in zip(starts, lengths, strict=True)])
    drift_sources = sorted(bank.sampler_logits.keys() - {"float32"})
    source = {"match": "float32", "drift": str(rng.choice(drift_sources))}.get(cause, "bfloat16")
    shared_temperature = float(rng.choice([1.0, 1.0, 0.7]))  # a temperature that both sides apply is no fault
    train = bank.logits[rows] / shared_temperature
    sampler = drawn_from = bank.sampler_logits[source][rows] / shared_temperature
    description = source

    if cause == "temperature":
        temperature = float(rng.choice([0.6, 0.8, 0.9, 0.95, 1.05, 1.1, 1.3]))
        drawn_from = sampler / temperature
        if rng.random() < 0.5:
            description = f"{temperature}, left out by the trainer"
            sampler = drawn_from
        else:
            description = f"{temperature}, left out by the sampler"
            train = train / temperature
    elif cause == "truncation":
        description = str(
            rng.choice(["top-p 0.8", "top-p 0.9", "top-p 0.95", "top-p 0.98", "top-k 10", "top-k 50", "min-p 0.05"])
        )
        sampler = drawn_from = _truncate(sampler, bank.counts, description)

    cumulative = (np.exp(_log_softmax(drawn_from, bank.counts)) * bank.counts).cumsum(axis=1)
    tokens = (cumulative < rng.random((len(rows), 1)) * cumulative[:, -1:]).sum(axis=1)

    def score(logits: np.ndarray) -> list[np.ndarray]:
        logprobs = _log_softmax(logits, bank.counts)[np.arange(len(rows)), tokens].round(6)
        return np.split(logprobs, lengths.cumsum()[:-1])

    case = Case(description, score(train), score(sampler))
    return CORRUPTIONS[cause](case, rng) if cause in CORRUPTIONS else case


def _log_softmax(logits: np.ndarray, counts: np.ndarray) -> np.ndarray:
    logits = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits) @ counts)[:, None]


def _truncate(logits: np.ndarray, counts: np.ndarray, description: str) -> np.ndarray:
    """Set to -inf the logits that a rule such as "top-p 0.9", "top-k 10" or "min-p 0.05" excludes."""
    rule, limit = description.split()
    order = np.argsort(-logits, axis=1)
    probabilities = np.take_along_axis(np.exp(_log_softmax(logits, counts)), order, axis=1)
    if rule == "min-p":
        is_kept = probabilities >= float(limit) * probabilities[:, :1]
    else:
        amounts = counts[order] * probabilities if rule == "top-p" else counts[order]
        is_kept = amounts.cumsum(axis=1) - amounts < float(limit)
    return np.where(np.take_along_axis(is_kept, order.argsort(axis=1), axis=1), logits, -np.inf)


def _shift(case: Case, rng: np.random.Generator) -> Case:
    """Put one side a position ahead of the other."""
    if rng.choice(["trainer", "sampler"]) == "trainer":
        return Case("trainer ahead", [row[1:] for row in case.logp_train], [row[:-1] for row in case.logp_sampler])
    return Case("sampler ahead", [row[:-1] for row in case.logp_train], [row[1:] for row in case.logp_sampler])


def _insert_placeholders(case: Case, rng: np.random.Generator) -> Case:
    """Overwrite a short run of one side's values in some of the sequences."""
    value = rng.choice([0.0, 0.0, 0.0, 1.0, -1.0, -100.0, np.nan])
    fraction = rng.choice([0.1, 0.25, 0.6])
    rows = case.logp_sampler if rng.random() < 0.8 else case.logp_train
    for row in rows[: round(fraction * len(rows))]:
        start = rng.integers(len(row) - 4)
        row[start : start + rng.integers(3, 12)] = value
    return Case(f"{value} in {fraction:.0%} of sequences", case.logp_train, case.logp_sampler)


def _misalign(case: Case, rng: np.random.Generator) -> Case:
    """In some of the sequences, drop tokens from the middle of one side, and as many from the end of the other."""
    fraction = rng.choice([0.06, 0.25, 0.5, 1.0])
    dropped = rng.choice([1, 1, 1, 2, 5])
    for index in range(round(fraction * len(case.logp_train))):
        cut_in_middle, cut_at_end = case.logp_train, case.logp_sampler
        if rng.choice([False, True]):
            cut_in_middle, cut_at_end = cut_at_end, cut_in_middle
        length = len(cut_in_middle[index])
        position = rng.integers(length // 5, length * 3 // 5)
        cut_in_middle[index] = np.delete(cut_in_middle[index], range(position, position + dropped))
        cut_at_end[index] = cut_at_end[index][:-dropped]
    return Case(f"{dropped} dropped in {fraction:.0%} of sequences", case.logp_train, case.logp_sampler)


CORRUPTIONS: dict[str, Callable[[Case, np.random.Generator], Case]] = {
    "shift": _shift,
    "placeholder": _insert_placeholders,
    "misaligned": _misalign,
}
