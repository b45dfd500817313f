"""Both sides' log-probabilities for the same sampled tokens, without padding."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

# Filler such as -9999 would overflow exp, and a ratio of e^50 says all there is to say.
LOG_RATIO_LIMIT = 50.0
# Below this a token's value stands for -inf, as does vLLM's -9999, which bfloat16 rounds to -9984.
LOWEST_LOGP = -9000.0
_TOKENS_A_CHUNK = 1 << 15


@dataclass(frozen=True, eq=False)
class PairedLogprobs:
    """Sequences end to end. Masked tokens are gone, and no sequence is empty."""

    logp_train: np.ndarray
    logp_sampler: np.ndarray
    lengths: np.ndarray
    steps: np.ndarray | None = None
    """Each sequence's training step, NaN where that is unknown."""
    is_control: bool = False
    """They are the log-densities of a control policy's actions."""

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def positions(self) -> np.ndarray:
        return np.arange(len(self.logp_train)) - np.repeat(self.starts, self.lengths)

    @cached_property
    def is_scored(self) -> np.ndarray:
        """For each token, whether both sides have a log-probability. The other tokens are called missing."""
        return self.is_usable(self.logp_train) & self.is_usable(self.logp_sampler)

    @cached_property
    def log_ratio(self) -> np.ndarray:
        """Clamped, and 0 at missing tokens."""
        difference = np.zeros(len(self.logp_train))
        np.subtract(self.logp_train, self.logp_sampler, out=difference, where=self.is_scored)
        return difference.clip(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT, out=difference)

    def is_usable(self, logp: np.ndarray) -> np.ndarray:
        return (logp > (-np.inf if self.is_control else LOWEST_LOGP)) & (logp < np.inf)

    def without_missing(self) -> "PairedLogprobs":
        """The scored tokens alone. Positions and sequences' numbers close up."""
        if self.is_scored.all():
            return self
        lengths = self.sums(self.is_scored)
        train, sampler = self.logp_train[self.is_scored], self.logp_sampler[self.is_scored]
        return PairedLogprobs(train, sampler, lengths[lengths > 0], is_control=self.is_control)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """A value for each token, added up over each sequence."""
        return np.add.reduceat(values, self.starts, dtype=np.int64 if values.dtype == bool else None)

    def take(self, sequences: np.ndarray) -> "PairedLogprobs":
        lengths = self.lengths[sequences]
        tokens = np.repeat(self.starts[sequences] - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
        steps = None if self.steps is None else self.steps[sequences]
        return PairedLogprobs(self.logp_train[tokens], self.logp_sampler[tokens], lengths, steps, self.is_control)

    def first_tokens(self, order: np.ndarray, tokens: int) -> np.ndarray:
        """As many of the sequences in `order` as it takes to have `tokens` tokens."""
        return order[: np.searchsorted(np.cumsum(self.lengths[order]), tokens) + 1]

    def chunks(self) -> Iterator["PairedLogprobs"]:
        """Whole sequences, in pieces that stay in the processor's cache."""
        total = len(self.logp_train)
        cuts = np.unique([*np.searchsorted(self.starts, range(0, total, _TOKENS_A_CHUNK)), len(self.lengths)])
        for first, last in itertools.pairwise(cuts):
            tokens = slice(self.starts[first], self.starts[last - 1] + self.lengths[last - 1])
            lengths = self.lengths[first:last]
            yield PairedLogprobs(
                self.logp_train[tokens], self.logp_sampler[tokens], lengths, is_control=self.is_control
            )
