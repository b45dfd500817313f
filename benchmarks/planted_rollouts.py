"""Test cases for the audit that are whole rollouts, sampled token by token with known faults switched on.

`audit_rollouts.py` samples from real language models, and the tests from `BigramModel`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from planted import CORRUPTIONS, Case

FAULTS = ("temperature", "truncation", "penalty", "stale", "rounding", "shift", "placeholder", "misaligned")
STEPS, WORKERS = 8, 4
_TRUNCATIONS = ("top-p 0.9", "top-p 0.95", "top-p 0.98", "top-k 20", "top-k 50", "min-p 0.05")
_PENALTIES = (
    *("presence 0.2", "presence 0.6", "frequency 0.1", "frequency 0.3"),
    *("repetition 1.03", "repetition 1.1", "bias 1.5", "bias -1"),
)

NextLogits = Callable[[np.ndarray | None], tuple[np.ndarray, np.ndarray]]
"""From each row's latest token, or None at first, to the trainer's and a sound sampler's (rows, entries) logits."""


class Model(Protocol):
    counts: np.ndarray
    """(entries,): how many tokens of the vocabulary each entry stands for."""
    common_tokens: Sequence[int]
    end_token: int

    def start(self, noise: str, updates_behind: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, NextLogits]:
        """(rows, length) prompts, for a sampler with this noise whose weights lag by so many updates in each row."""


@dataclass(frozen=True)
class Recipe:
    """How a case is sampled and scored. The defaults are a sound sampler's."""

    noise: str = "bfloat16 head"
    sync: str = "each step"
    """Or "never", "every 3" steps, or "1 behind"."""
    shared_temperature: float = 1.0
    temperature: float = 1.0
    """The sampler's, over the shared one."""
    reports_raw: bool = False
    """Whether it is the sampler's log-probabilities that leave `temperature` out, or else the trainer's."""
    truncation: str = ""
    penalty: str = ""
    rounding: str = ""
    """The side that subtracts a bfloat16 logsumexp."""
    corruption: str = ""
    worker: int | None = None
    """The only worker that has the temperature, the truncation and the penalty."""
    sequences: int = 32
    length: int = 48


def add_fault(recipe: Recipe, fault: str, rng: np.random.Generator) -> Recipe:
    """Switch on a random variant of one of `FAULTS`."""
    if fault == "temperature":
        return replace(recipe, temperature=float(rng.choice([0.7, 0.8, 0.9, 1.15])), reports_raw=rng.random() < 0.3)
    variants = {"truncation": _TRUNCATIONS, "penalty": _PENALTIES, "rounding": ("trainer", "trainer", "sampler")}
    changes: dict[str, Any] = {"sync": "never"} if fault == "stale" else {"corruption": fault}
    return replace(recipe, **({fault: str(rng.choice(variants[fault]))} if fault in variants else changes))


def roll_out(model: Model, recipe: Recipe, rng: np.random.Generator) -> dict[str, Any]:
    """The fields of a dump."""
    rows = np.arange(recipe.sequences)
    steps, workers = rows * STEPS // len(rows), rows % WORKERS
    lags = {"each step": 0 * steps, "never": steps, "every 3": steps % 3, "1 behind": np.minimum(steps, 1)}
    prompts, next_logits = model.start(recipe.noise, lags[recipe.sync], rng)
    is_faulty = ((workers == recipe.worker) | (recipe.worker is None))[:, None]
    temperature = np.where(is_faulty, recipe.temperature, 1).astype(np.float32)
    biased_tokens = rng.choice(model.common_tokens, rng.integers(1, 3), replace=False)

    times_sampled, is_in_prompt = np.zeros((2, len(rows), len(model.counts)), np.float32)
    is_in_prompt[rows[:, None], prompts] = 1
    tokens, columns = None, []
    for _ in range(recipe.length):
        train, raw = next_logits(tokens)
        if recipe.penalty:
            penalised = _penalise(raw, recipe.penalty, times_sampled, is_in_prompt, biased_tokens, model.end_token)
            raw = np.where(is_faulty, penalised, raw)
        train, raw = train / recipe.shared_temperature, raw / recipe.shared_temperature
        drawn_from = raw / temperature
        if recipe.truncation:
            drawn_from = np.where(is_faulty, _truncate(drawn_from, model.counts, recipe.truncation), drawn_from)
        sampler = drawn_from
        if recipe.reports_raw and not recipe.truncation:  # raw values would hide the truncation
            train, sampler = train / temperature, drawn_from * temperature

        cumulative = (np.exp(drawn_from - drawn_from.max(axis=1, keepdims=True)) * model.counts).cumsum(1, float)
        tokens = (cumulative < rng.random((len(rows), 1)) * cumulative[:, -1:]).sum(axis=1)
        times_sampled[rows, tokens] += 1
        sides = {"trainer": train, "sampler": sampler}.items()
        columns.append([tokens, *(_score(x, model.counts, tokens, side == recipe.rounding) for side, x in sides)])

    tokens, train, sampler = np.transpose(columns, (1, 2, 0))
    case = Case("", list(train.round(6)), list(sampler.round(6)))
    if recipe.corruption:
        case = CORRUPTIONS[recipe.corruption](case, rng)
    return {
        "logp_train": case.logp_train,
        "logp_sampler": case.logp_sampler,
        "tokens": [ids[: len(logp)].astype(int) for ids, logp in zip(tokens, case.logp_sampler, strict=True)],
        "prompt_tokens": prompts,
        "step": steps,
        "worker": workers,
    }


def to_bfloat16(values: np.ndarray) -> np.ndarray:
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def _score(logits: np.ndarray, counts: np.ndarray, tokens: np.ndarray, is_rounded: bool) -> np.ndarray:
    round_off = to_bfloat16 if is_rounded else np.asarray
    logits = round_off(logits)
    largest = logits.max(axis=1)
    total = (np.exp(logits - largest[:, None]) * counts).sum(axis=1, dtype=float)
    return round_off(logits[np.arange(len(tokens)), tokens] - round_off(largest + np.log(total)))


def _penalise(
    logits: np.ndarray, rule: str, times_sampled: np.ndarray, is_in_prompt: np.ndarray, biased: np.ndarray, end: int
) -> np.ndarray:
    """Apply a rule such as "presence 0.6", with vLLM's meaning."""
    kind, size = rule.split()[0], float(rule.split()[1])
    if kind == "repetition":
        return np.where(times_sampled + is_in_prompt > 0, np.minimum(logits / size, logits * size), logits)
    if kind in ("bias", "end"):
        logits = logits.copy()
        logits[:, biased if kind == "bias" else end] += size
        return logits
    return logits - size * (times_sampled if kind == "frequency" else np.minimum(times_sampled, 1))


def _truncate(logits: np.ndarray, counts: np.ndarray, rule: str) -> np.ndarray:
    """Set to -inf the logits that a rule such as "top-p 0.9" excludes."""
    kind, limit = rule.split()[0], float(rule.split()[1])
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    if kind == "min-p":
        return np.where(odds >= limit, logits, -np.inf)
    order = np.argsort(-logits, axis=1)
    amounts = counts * odds / (odds @ counts)[:, None] if kind == "top-p" else np.broadcast_to(counts, odds.shape)
    last = (np.take_along_axis(amounts, order, axis=1).cumsum(axis=1)[:, :-1] < limit).sum(axis=1, keepdims=True)
    return np.where(logits >= np.take_along_axis(logits, np.take_along_axis(order, last, 1), 1), logits, -np.inf)


class BigramModel:
    """Zipf's law, reshuffled a little for each previous token. The end token is likely only after a full stop."""

    common_tokens, end_token, _FULL_STOP = (3, 4, 6), 299, 2

    def __init__(self, rng: np.random.Generator) -> None:
        self.counts = np.ones(300, np.float32)
        zipf = -np.log(np.arange(1, 301))
        self._logits = 12 + rng.uniform(0.6, 1.8, (300, 1)) * (zipf + rng.normal(0, 1.2, (300, 300)))
        self._logits[:, self._FULL_STOP] += 0.5
        self._logits[self._FULL_STOP, self.end_token] = self._logits[self._FULL_STOP].max()
        self._update = rng.normal(0, 0.04, (300, 300))

    def start(self, noise: str, updates_behind: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, NextLogits]:
        prompts = rng.integers(40, size=(len(updates_behind), 8))

        def next_logits(tokens: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
            previous = prompts[:, -1] if tokens is None else tokens
            logits = self._logits[previous] + rng.normal(0, 0.3, (len(previous), 300))
            routing = np.where(rng.random((len(logits), 1)) < 0.02, 1.0, 0.02)
            errors = {"bfloat16 head": 0, "bfloat16": 0.03, "fp8": 0.2, "expert routing": routing}[noise]
            sampler = to_bfloat16(logits + errors * rng.standard_normal(logits.shape))
            return logits + updates_behind[:, None] * self._update[previous], sampler

        return prompts, next_logits
