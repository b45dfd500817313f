"""The trainer's and the sampler's log-probabilities of the same sampled tokens, packed without padding."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

# A placeholder such as -9999 would overflow exp, and a weight of e^50 is already conclusive.
MAX_LOG_RATIO = 50.0
# A lower value stands for -inf, as does vLLM's -9999, which bfloat16 rounds to -9984.
MIN_LOGP = -9000.0
_TOKENS_PER_CHUNK = 1 << 15


@dataclass(frozen=True, eq=False)
class PairedLogprobs:
    """Sequences concatenated into flat arrays. Masked tokens have been removed, and no sequence is empty."""

    logp_train: np.ndarray
    logp_sampler: np.ndarray
    lengths: np.ndarray
    steps: np.ndarray | None = None
    """Each sequence's training step, NaN where that is unknown."""
    is_control: bool = False
    """Whether the values are log-densities of a control policy's actions, which may be positive."""

    @classmethod
    def from_sequences(
        cls, logp_train: Sequence[np.ndarray], logp_sampler: Sequence[np.ndarray], *, is_control: bool = False
    ) -> "PairedLogprobs":
        return cls(
            logp_train=np.concatenate(logp_train, dtype=np.float64),
            logp_sampler=np.concatenate(logp_sampler, dtype=np.float64),
            lengths=np.array([len(sequence) for sequence in logp_train]),
            is_control=is_control,
        )

    @cached_property
    def starts(self) -> np.ndarray:
        """The index of each sequence's first token."""
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def positions(self) -> np.ndarray:
        """Each token's position in its sequence."""
        return np.arange(len(self.logp_train)) - self.repeat_per_token(self.starts)

    @cached_property
    def is_scored(self) -> np.ndarray:
        """For each token, whether both sides have a log-probability. The other tokens are called missing."""
        return self.is_valid(self.logp_train) & self.is_valid(self.logp_sampler)

    @cached_property
    def log_ratio(self) -> np.ndarray:
        """logp_train - logp_sampler, clamped to ±MAX_LOG_RATIO, and 0 at missing tokens."""
        difference = np.zeros(len(self.logp_train))
        np.subtract(self.logp_train, self.logp_sampler, out=difference, where=self.is_scored)
        return difference.clip(-MAX_LOG_RATIO, MAX_LOG_RATIO, out=difference)

    def is_valid(self, logp: np.ndarray) -> np.ndarray:
        """False at NaN, infinity, and a finite stand-in for -inf."""
        lower_bound = -np.inf if self.is_control else MIN_LOGP
        return (logp > lower_bound) & (logp < np.inf)

    def sum_per_sequence(self, token_values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(token_values, self.starts, dtype=np.int64 if token_values.dtype == bool else None)

    def repeat_per_token(self, sequence_values: np.ndarray) -> np.ndarray:
        return np.repeat(sequence_values, self.lengths)

    def drop_missing(self) -> "PairedLogprobs":
        """Keep only the scored tokens. This renumbers positions and sequences."""
        if self.is_scored.all():
            return self
        lengths = self.sum_per_sequence(self.is_scored)
        train, sampler = self.logp_train[self.is_scored], self.logp_sampler[self.is_scored]
        return PairedLogprobs(train, sampler, lengths[lengths > 0], is_control=self.is_control)

    def take(self, sequence_indices: np.ndarray) -> "PairedLogprobs":
        """Select whole sequences, in the order given."""
        lengths = self.lengths[sequence_indices]
        new_starts = np.cumsum(lengths) - lengths
        tokens = np.repeat(self.starts[sequence_indices] - new_starts, lengths) + np.arange(lengths.sum())
        steps = None if self.steps is None else self.steps[sequence_indices]
        return PairedLogprobs(self.logp_train[tokens], self.logp_sampler[tokens], lengths, steps, self.is_control)

    def limit_to_tokens(self, sequence_indices: np.ndarray, token_budget: int) -> np.ndarray:
        """The shortest prefix of `sequence_indices` whose sequences reach `token_budget` tokens."""
        cumulative_tokens = np.cumsum(self.lengths[sequence_indices])
        return sequence_indices[: np.searchsorted(cumulative_tokens, token_budget) + 1]

    def chunks(self) -> Iterator["PairedLogprobs"]:
        """Split into batches of whole sequences, each small enough for the CPU's cache."""
        chunk_starts = np.searchsorted(self.starts, range(0, len(self.logp_train), _TOKENS_PER_CHUNK))
        for start, stop in itertools.pairwise(np.unique([*chunk_starts, len(self.lengths)])):
            tokens = slice(self.starts[start], self.starts[stop - 1] + self.lengths[stop - 1])
            train, sampler = self.logp_train[tokens], self.logp_sampler[tokens]
            yield PairedLogprobs(train, sampler, self.lengths[start:stop], is_control=self.is_control)
