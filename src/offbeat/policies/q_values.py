"""DQN's action values in NumPy, and the greedy and epsilon-greedy actions that follow from them.

The network is duelling (Wang et al., 2016): its outputs are an advantage for each *column*, then the state's value.
Columns are grouped in heads. An action picks one column in each head, and its Q-value is

    value + mean over heads(advantage of the picked column - mean advantage of the head)

An action of several choices has a head for each (Seyde et al., 2023). That cannot express choices that depend on one
another, so where there are few combinations, a single head has a column for each.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

MAX_JOINT_ACTIONS = 64
STOCHASTIC_EPSILON = 0.05
"""Each head's chance of a random legal action, when a saved policy is asked not to be deterministic."""
GREEDY = -1.0
"""The noise of a head that does not explore."""


@dataclass(frozen=True)
class QHeads:
    """How the choices of a discrete action map onto a Q-network's columns.

    `legal` is boolean, (batch size, columns), or None if every column is. `columns` is (batch size, heads).
    """

    choice_sizes: tuple[int, ...]

    @cached_property
    def is_joint(self) -> bool:
        return len(self.choice_sizes) > 1 and math.prod(self.choice_sizes) <= MAX_JOINT_ACTIONS

    @cached_property
    def offsets(self) -> np.ndarray:
        """(heads + 1,): where each head's columns begin, followed by the number of columns."""
        return np.cumsum([0, math.prod(self.choice_sizes)] if self.is_joint else [0, *self.choice_sizes])

    @cached_property
    def ranges(self) -> list[tuple[int, int]]:
        """Each head's first column, and the one after its last."""
        return list(itertools.pairwise(self.offsets.tolist()))

    @cached_property
    def joint_actions(self) -> np.ndarray:
        """(columns, choices): the raw action of each column of a joint head."""
        return np.array(list(itertools.product(*map(range, self.choice_sizes))))

    @cached_property
    def joint_options(self) -> np.ndarray:
        """(columns, choices): where in an action mask the options of each column of a joint head lie."""
        return self.joint_actions + np.cumsum([0, *self.choice_sizes[:-1]])

    def legal_columns(self, masks: np.ndarray) -> np.ndarray:
        """Convert action masks, (batch size, options), to `legal`."""
        return np.asarray(masks[:, self.joint_options].all(axis=2)) if self.is_joint else masks

    def to_columns(self, raw_actions: np.ndarray) -> np.ndarray:
        choices = raw_actions.astype(np.int64)
        if self.is_joint:
            return np.ravel_multi_index(tuple(choices.T), self.choice_sizes)[:, None]
        return choices + self.offsets[:-1]

    def to_raw(self, columns: np.ndarray) -> np.ndarray:
        return (self.joint_actions[columns[:, 0]] if self.is_joint else columns - self.offsets[:-1]).astype(np.float32)

    def greedy(self, outputs: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
        """The legal columns with the highest Q-value."""
        advantages = outputs[:, :-1] if legal is None else np.where(legal, outputs[:, :-1], -np.inf)
        return np.stack([first + advantages[:, first:last].argmax(axis=1) for first, last in self.ranges], axis=1)

    def select(self, outputs: np.ndarray, legal: np.ndarray | None, noise: np.ndarray) -> np.ndarray:
        """The greedy columns where `noise` is `GREEDY`. A noise in [0, 1) picks that quantile of the legal ones."""
        columns = self.greedy(outputs, legal)
        for head, (first, last) in enumerate(self.ranges):
            rows = np.flatnonzero(noise[:, head] != GREEDY)
            if len(rows):
                counts = np.arange(1, 1 + last - first)[None] if legal is None else legal[rows, first:last].cumsum(1)
                columns[rows, head] = first + (counts <= noise[rows, head, None] * counts[:, -1:]).sum(axis=1)
        return columns

    def log_prob(self, outputs: np.ndarray, legal: np.ndarray | None, columns: np.ndarray) -> np.ndarray:
        """The log-probability of `columns`, (batch size,), when each head explores with `STOCHASTIC_EPSILON`."""
        is_legal = np.ones_like(outputs[:, :-1], bool) if legal is None else legal
        n_legal = np.add.reduceat(is_legal, self.offsets[:-1], axis=1, dtype=int)
        random_part = STOCHASTIC_EPSILON * np.take_along_axis(is_legal, columns, axis=1) / n_legal
        greedy_part = (1 - STOCHASTIC_EPSILON) * (columns == self.greedy(outputs, legal))
        with np.errstate(divide="ignore"):  # an illegal action has probability 0
            return np.log(random_part + greedy_part).sum(axis=1)

    def q_values(self, outputs: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The Q-value of each row's `columns`: (batch size,)."""
        mean_advantages = np.stack([outputs[:, first:last].mean(axis=1) for first, last in self.ranges], axis=1)
        return outputs[:, -1] + (np.take_along_axis(outputs, columns, axis=1) - mean_advantages).mean(axis=1)


def epsilon_greedy_noise(epsilon: float, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Noise for `QHeads.select`, of which each entry explores with probability `epsilon`."""
    return np.where(rng.random(shape) < epsilon, rng.random(shape, np.float32), np.float32(GREEDY))
