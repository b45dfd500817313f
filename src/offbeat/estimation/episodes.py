"""`Episodes`: the part of a log that an estimate is made from, as plain arrays."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from offbeat.data.large_arrays import compute_rows
from offbeat.envs.layout import Layout
from offbeat.estimation.states import States
from offbeat.policies.actions import ActionMap

MAX_TRANSITIONS = 500_000
"""A longer log is represented by random episodes that add up to this."""
_MAX_STEPS_OVER_LONGEST = 10


@dataclass(frozen=True, kw_only=True)
class Episodes:
    """Arrays have an entry for each transition, by episode and time, unless they say otherwise.

    States are in the same order, and a transition's next state is the one after its own, if it `has_next`.
    """

    source: States
    action_layout: Layout
    dataset_indices: np.ndarray
    features: np.ndarray
    masks: np.ndarray | None
    is_first: np.ndarray
    """These four are for each state. `is_first` is true where the state before did not lead to it."""
    state: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    has_next: np.ndarray
    logp_sampler: np.ndarray | None
    option_probabilities: np.ndarray | None
    episode: np.ndarray
    time: np.ndarray
    lengths: np.ndarray
    is_whole: np.ndarray
    has_gaps: np.ndarray
    is_held_out: np.ndarray
    """These four are for each episode."""
    horizon: int | None

    @cached_property
    def starts(self) -> np.ndarray:
        """Each episode's first transition."""
        return self.lengths.cumsum() - self.lengths

    @property
    def max_steps(self) -> int:
        """How far a value looks ahead. Without a time limit, another policy's episodes may outlast the logger's."""
        return self.horizon or _MAX_STEPS_OVER_LONGEST * int(self.lengths.max())

    def returns(self, gamma: float) -> np.ndarray:
        return np.add.reduceat(self.rewards * gamma**self.time, self.starts)

    def inputs(self, states: np.ndarray, raw_actions: np.ndarray) -> np.ndarray:
        """For a network of the state and the action."""
        return np.hstack([self.features[states], self.encode(raw_actions)])

    def encode(self, raw_actions: np.ndarray) -> np.ndarray:
        """(actions, width), for a network: continuous columns standardised as the logger's are, and choices one-hot."""
        layout, (mean, std) = self.action_layout, self.action_moments
        encoded = np.zeros((len(raw_actions), layout.width), np.float32)
        encoded[:, : layout.n_continuous] = (raw_actions[:, : layout.n_continuous] - mean) / std
        if layout.options:
            options = raw_actions[:, layout.n_continuous :].astype(np.int64) + layout.choice_offsets[:-1]
            np.put_along_axis(encoded, options, 1.0, axis=1)
        return encoded

    @cached_property
    def action_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of each continuous column."""
        continuous = self.actions[:, : self.action_layout.n_continuous].astype(np.float64)
        return continuous.mean(axis=0), np.maximum(continuous.std(axis=0), 1e-3)


def gather_episodes(states: States, is_held_out: np.ndarray, rng: np.random.Generator) -> Episodes:
    """`is_held_out` has a flag for each episode of the log."""
    logs, dataset = states.logs, states.logs.dataset
    shuffled = rng.permutation(len(logs.lengths))
    is_kept = np.zeros(len(logs.lengths), bool)
    is_kept[shuffled] = logs.lengths[shuffled].cumsum() - logs.lengths[shuffled] < MAX_TRANSITIONS
    kept = np.flatnonzero(is_kept[logs.episode])
    rows, time = logs.rows[kept], logs.time[kept]
    # An estimate stops at the horizon by itself. Any earlier end is one that the policy's episodes may have too.
    is_last = (time + 1 == logs.lengths[logs.episode[kept]]) & logs.is_whole[logs.episode[kept]]
    terminated = (logs.terminated[kept] | is_last) & (time + 1 != logs.horizon)

    has_next = states.has_next[kept] & ~terminated & ~logs.terminated[kept]
    is_followed = logs.outcomes.continues[rows] & (np.append(time[1:], 0) > 0)
    adds_state = has_next & ~is_followed
    state = np.arange(len(rows)) + adds_state.cumsum() - adds_state
    indices, is_first = np.empty(len(rows) + adds_state.sum(), np.int64), np.zeros(len(rows) + adds_state.sum(), bool)
    indices[state], indices[state[adds_state] + 1] = rows, dataset.next_index[rows[adds_state]]
    is_first[state] = np.append(True, ~is_followed[:-1])

    lengths = logs.lengths[is_kept]
    return Episodes(
        source=states,
        action_layout=dataset.action_layout,
        dataset_indices=indices,
        features=compute_rows(lambda part: states.features(indices[part]), len(indices)),
        masks=states.masks(indices),
        is_first=is_first,
        state=state,
        actions=ActionMap(dataset.action_layout).to_raw([leaf[rows] for leaf in dataset.actions]),
        rewards=logs.rewards[kept],
        terminated=terminated,
        has_next=has_next,
        logp_sampler=None if dataset.logp_sampler is None else dataset.logp_sampler[rows],
        option_probabilities=None if dataset.option_probabilities is None else dataset.option_probabilities[rows],
        episode=np.arange(len(lengths)).repeat(lengths),
        time=time,
        lengths=lengths,
        is_whole=logs.is_whole[is_kept],
        has_gaps=logs.has_gaps[is_kept],
        is_held_out=is_held_out[is_kept],
        horizon=logs.horizon,
    )
