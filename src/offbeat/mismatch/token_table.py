"""A flat table of scored tokens, with what came before each. The tests of the sampler's distribution read it."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from offbeat.mismatch.findings import Side
from offbeat.mismatch.paired import MAX_LOG_RATIO, PairedLogprobs
from offbeat.mismatch.rollouts import UNKNOWN, Rollouts

# Closer to 0 than this, a saved log-probability has too few digits left to give its log-odds.
_LOGP_RESOLUTION = 1e-4
_MAX_RARE_LOGP = -1.5


@dataclass(frozen=True, eq=False)
class TokenTable:
    """Each field has an entry for each token."""

    logp_train: np.ndarray
    logp_sampler: np.ndarray
    sequence: np.ndarray
    position: np.ndarray
    turn: np.ndarray
    token: np.ndarray
    previous_token: np.ndarray
    times_sampled: np.ndarray
    """How often the same id was sampled earlier in this turn."""
    is_seen: np.ndarray
    """Whether the same id came earlier at all, as in the prompt."""

    def __len__(self) -> int:
        return len(self.logp_train)

    def select(self, rows: np.ndarray) -> "TokenTable":
        return TokenTable(*(getattr(self, field.name)[rows] for field in fields(self)))

    def logp(self, side: Side) -> np.ndarray:
        return self.logp_sampler if side == "sampler" else self.logp_train

    def sides(self) -> list[tuple[Side, np.ndarray, np.ndarray]]:
        """Each side's name, its log-probabilities, and those of the other side."""
        return [("sampler", self.logp_sampler, self.logp_train), ("trainer", self.logp_train, self.logp_sampler)]

    @cached_property
    def log_ratio(self) -> np.ndarray:
        return (self.logp_train - self.logp_sampler).clip(-MAX_LOG_RATIO, MAX_LOG_RATIO)

    @cached_property
    def squared_gap(self) -> float:
        return float(self.log_ratio @ self.log_ratio)

    def share_of(self, explained: np.ndarray) -> float:
        """The fraction of the summed squared gap that some parts of the log-ratios make up."""
        return min(1.0, float(explained @ explained) / self.squared_gap) if self.squared_gap else 0.0

    def share_of_effect(self, coefficient: float, feature: np.ndarray) -> float:
        """The fraction of the summed squared gap that is due to adding coefficient * feature to the trainer's logits.

        To first order log w = coefficient * (feature - its expectation), whose square has the mean of log w times the
        uncentred term. A regression would miss the part that varies with the context.
        """
        explained = coefficient * (self.log_ratio @ (feature - feature.mean()))
        return float(np.clip(explained / self.squared_gap, 0, 1)) if self.squared_gap else 0.0

    @cached_property
    def mean_logp(self) -> np.ndarray:
        """Noise on either side does not correlate the gap with this, as it does with one side's value."""
        return (self.logp_train + self.logp_sampler) / 2

    @cached_property
    def distinct(self) -> "TokenTable":
        """The tokens that have log-odds, without repeats: a prompt that is sampled many times repeats its first."""
        rows = np.flatnonzero(np.maximum(self.logp_train, self.logp_sampler) < -_LOGP_RESOLUTION)
        _, firsts = np.unique(self.logp_train[rows] + np.pi * self.logp_sampler[rows], return_index=True)
        return self.select(rows[firsts])

    @cached_property
    def rare(self) -> "TokenTable":
        """The unlikely ones of `distinct`. Truncation moves their log-odds far less than the likely ones'."""
        return self.distinct.select(self.distinct.mean_logp < _MAX_RARE_LOGP)

    @cached_property
    def log_odds_gap(self) -> np.ndarray:
        """The trainer's log-odds minus the sampler's, for `distinct` tokens. An error in a logit shows here whole."""
        return (_log_odds(self.logp_train) - _log_odds(self.logp_sampler)).clip(-MAX_LOG_RATIO, MAX_LOG_RATIO)

    @cached_property
    def mean_log_odds(self) -> np.ndarray:
        return (_log_odds(self.logp_train) + _log_odds(self.logp_sampler)) / 2


def make_token_table(paired: PairedLogprobs, rollouts: Rollouts) -> TokenTable:
    mask, count = rollouts.mask.values, len(paired.logp_train)
    sequences, unknown = paired.repeat_per_token(np.arange(len(paired.lengths))), np.full(count, UNKNOWN)
    turns = unknown if rollouts.turns is None else rollouts.turns.values[mask]
    history = unknown, unknown, np.zeros(count, int), np.zeros(count, bool)
    if rollouts.tokens is not None:
        tokens = rollouts.tokens.values
        previous = np.where(paired.positions > 0, np.roll(tokens, 1)[mask], UNKNOWN)

        # The prompts go first, so that their tokens count as earlier.
        parts = [rollouts.tokens] if rollouts.prompts is None else [rollouts.prompts, rollouts.tokens]
        all_rows, all_ids = np.concatenate([x.rows for x in parts]), np.concatenate([x.values for x in parts])
        is_seen = _earlier_occurrences(all_rows, all_ids)[-len(tokens) :][mask] > 0
        starts_turn = (np.diff(sequences, prepend=-1) != 0) | (np.diff(turns, prepend=UNKNOWN) != 0)
        history = tokens[mask], previous, _earlier_occurrences(starts_turn.cumsum(), tokens[mask]), is_seen
    table = TokenTable(paired.logp_train, paired.logp_sampler, sequences, paired.positions, turns, *history)
    return table if paired.is_scored.all() else table.select(paired.is_scored)


def _earlier_occurrences(groups: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """How many earlier entries have the same group and id."""
    keys = (groups.astype(np.int64) << 32) + ids
    order = np.argsort(keys, kind="stable")
    ranks, starts_run = np.arange(len(keys)), np.diff(keys[order], prepend=keys.min() - 1) != 0
    counts = np.empty(len(keys), int)
    counts[order] = ranks - np.maximum.accumulate(ranks * starts_run)
    return counts * (ids != UNKNOWN)


def _log_odds(logp: np.ndarray) -> np.ndarray:
    return logp - np.log(-np.expm1(logp))
