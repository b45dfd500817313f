"""Whether a server repeats itself as often as its reported probabilities say.

A penalty on repetition moves probability among tokens of every rank, so a test of ranks alone can miss it.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from offbeat.language.servers import Token, likeliest

_NGRAMS = {1: "a token", 2: "a pair of tokens", 3: "three tokens in a row"}


class Repeats:
    """For each n: the reported probability at each position of completing an earlier n-gram, and how many did."""

    def __init__(self) -> None:
        self._probabilities: dict[int, list[float]] = {n: [] for n in _NGRAMS}
        self._counts = dict.fromkeys(_NGRAMS, 0)

    def add(self, prompt: Sequence[int], tokens: Sequence[Token]) -> None:
        """Only the likeliest tokens count, since the server reports no others."""
        ids, reported = [*prompt, *(token.id for token in tokens)], list(map(likeliest, tokens))
        for n in _NGRAMS:
            followers: dict[tuple[int, ...], set[int]] = {}
            for position in range(n - 1, len(ids)):
                seen = followers.setdefault(tuple(ids[position - n + 1 : position]), set())
                if position >= len(prompt):
                    repeats = {rival: p for rival, p in reported[position - len(prompt)].items() if rival in seen}
                    self._probabilities[n].append(min(sum(repeats.values()), 1))
                    self._counts[n] += ids[position] in repeats
                seen.add(ids[position])

    def tests(self) -> Iterator[tuple[float, str]]:
        """For each n, a p-value and the finding in words.

        Each draw depends on those before it, so the p-value is Freedman's bound for a martingale.
        """
        for n, name in _NGRAMS.items():
            probabilities = np.array(self._probabilities[n])
            expected, variance = probabilities.sum(), probabilities @ (1 - probabilities)
            gap = abs(self._counts[n] - expected)
            p_value = min(1.0, 2 * math.exp(-(gap**2) / (2 * (variance + gap / 3)))) if gap else 1.0
            told = (
                f"It repeats {name} {self._counts[n]:,} times, where its reported probabilities give {expected:,.0f}, "
                f"as under a penalty on repetition (p = {p_value:.1g})."
            )
            yield p_value, told
