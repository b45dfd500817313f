"""Sequence replay: a ring of rows for each environment, with the latent state stored beside each.

Row t holds an observation, the reward and flags of arriving at it, the action chosen after it, and the
state (h, z) that it led to. An episode of N transitions is N + 1 rows: its last has no action.
Once the environment has given an action mask, each row also holds the one that its action was chosen under.
That is all false where it is unknown: in an episode's last row, and in those from before the first mask.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from offbeat.dreamer.spec import AgentSpec
from offbeat.envs.layout import Leaves
from offbeat.storage import Tensors

Rewarder = Callable[[Leaves, np.ndarray, Leaves], np.ndarray]
"""From stored observations, raw actions and next observations to rewards."""

_ROWS_A_CALL = 4096
# The frontier is sought among this many rows, so that an update costs the same in a replay of any size.
_CANDIDATES, _NOVELTY_POWER = 4096, 4


class Place(NamedTuple):
    """Indices into the rings, each (rows, windows)."""

    stream: np.ndarray
    slot: np.ndarray


def blank_rows(spec: AgentSpec, *leading: int) -> Tensors:
    obs = spec.preprocessor.shrink(spec.obs.zeros(0))
    return {
        **{f"obs.{index}": np.zeros((*leading, *leaf.shape[1:]), leaf.dtype) for index, leaf in enumerate(obs)},
        "reward": np.zeros(leading, np.float32),
        **{flag: np.zeros(leading, bool) for flag in ("first", "last", "terminal")},
        "action": np.zeros((*leading, spec.raw_action_width), np.float32),
        "novelty": np.zeros(leading, np.float32),
        "h": np.zeros((*leading, spec.size.recurrent), np.float32),
        "z": np.zeros((*leading, spec.size.categoricals), np.uint8),
    }


def bytes_a_row(spec: AgentSpec, has_masks: bool) -> int:
    return sum(values.nbytes for values in blank_rows(spec, 1).values()) + (spec.action.options if has_masks else 0)


def obs_of(rows: Mapping[str, np.ndarray]) -> Leaves:
    return [values for name, values in rows.items() if name.startswith("obs.")]


class ReplayBuffer:
    """Windows have `length` rows to learn from, after one that only supplies the state and the action before."""

    def __init__(self, spec: AgentSpec, streams: int, capacity: int, length: int) -> None:
        self.window, self._ring = length + 1, math.ceil(capacity / streams)
        self._spec, self._rows = spec, blank_rows(spec, streams, self._ring)
        self.added = np.zeros(streams, np.int64)
        self._fresh = np.zeros(streams, np.int64)
        """In each stream, where the rows that no update has seen begin."""

    def __len__(self) -> int:
        return int((self.added - self._oldest).sum())

    @property
    def can_sample(self) -> bool:
        return bool((self.added - self._oldest).max() >= self.window)

    @property
    def largest_reward(self) -> float:
        """By absolute value."""
        return float(np.abs(self._rows["reward"]).max())

    @property
    def has_masks(self) -> bool:
        return "mask" in self._rows

    @property
    def _oldest(self) -> np.ndarray:
        return np.maximum(0, self.added - self._ring)

    def start_keeping_masks(self) -> None:
        if not self.has_masks:
            self._rows["mask"] = np.zeros((len(self.added), self._ring, self._spec.action.options), bool)

    def extremes(self) -> np.ndarray:
        """(2, columns): the lowest and highest value that is kept of each of the observation's real numbers."""
        by_stream = [
            self._spec.preprocessor.extremes([ring[stream, :added] for ring in obs_of(self._rows)])
            for stream, added in enumerate(self.added)
            if added
        ]
        return np.array([np.min(by_stream, axis=(0, 1)), np.max(by_stream, axis=(0, 1))])

    def add(self, streams: np.ndarray, obs: Leaves, **fields: np.ndarray | bool) -> None:
        """A row for each of these streams. What is not given is 0."""
        given = {f"obs.{index}": values for index, values in enumerate(obs)} | fields
        for name, ring in self._rows.items():
            ring[streams, self.added[streams] % self._ring] = given.get(name, 0)
        self.added[streams] += 1

    def sample(self, windows: int, rng: np.random.Generator, at_frontier: int = 0) -> tuple[Place, Tensors]:
        """Copies, (window, windows, ...). Rows that no update has seen come first, and the rest are uniform.

        But the last `at_frontier` end at novel rows. Those are a handful among thousands, and otherwise neither
        the model nor the explorer would meet them often enough to go on from there. A window's last row is one
        that dreams begin at.
        """
        counts = np.maximum(0, self.added - self._oldest - self.window + 1)
        draws = rng.integers(counts.sum(), size=windows + _CANDIDATES * bool(at_frontier))
        streams = np.searchsorted(counts.cumsum(), draws, side="right")
        starts = self._oldest[streams] + draws - (counts.cumsum() - counts)[streams]
        if at_frontier:
            ends = (starts[windows:] + self.window - 1) % self._ring
            odds = self._rows["novelty"][streams[windows:], ends].astype(np.float64) ** _NOVELTY_POWER + 1e-300
            chosen = windows + rng.choice(_CANDIDATES, at_frontier, p=odds / odds.sum())
            streams, starts = (np.concatenate([own[: windows - at_frontier], own[chosen]]) for own in (streams, starts))
        self._fresh = np.maximum(self._fresh, self._oldest)
        for index in range(windows):
            stream = (self.added - self._fresh).argmax()
            if self.added[stream] - self._fresh[stream] < self.window:
                break
            streams[index], starts[index] = stream, self._fresh[stream]
            self._fresh[stream] += self.window - 1
        return self._read(streams, starts, self.window)

    def latest_stretch(self, most_rows: int) -> Tensors:
        """(rows, 1, ...): the longest stretch within one episode among the first stream's recent rows."""
        first = max(self._oldest[0], self.added[0] - 50 * most_rows)
        flags = self._rows["first"][0, np.arange(first, self.added[0]) % self._ring]
        cuts = np.unique([0, *np.flatnonzero(flags), len(flags)])
        lengths = np.minimum(np.diff(cuts), most_rows)
        best = len(lengths) - 1 - lengths[::-1].argmax()
        return self._read(np.array([0]), np.array([first + cuts[best]]), lengths[best])[1]

    def store(self, place: Place, fresh: Tensors) -> None:
        """The newest beliefs about a sample's rows, less the first."""
        for name, values in fresh.items():
            self._rows[name][place.stream[1:], place.slot[1:]] = values

    def relabel(self, rewarder: Rewarder) -> None:
        """New rewards for every row. One that no transition led to gets 0."""
        spans = [np.arange(*ends) for ends in zip(self._oldest, self.added, strict=True)]
        streams, rows = np.repeat(np.arange(len(spans)), list(map(len, spans))), np.concatenate(spans)
        self._rows["reward"][streams, rows % self._ring] = 0
        is_arrival = (rows > self._oldest[streams]) & ~self._rows["first"][streams, rows % self._ring]
        streams, rows = streams[is_arrival], rows[is_arrival]
        for first in range(0, len(rows), _ROWS_A_CALL):
            part = slice(first, first + _ROWS_A_CALL)
            place, pairs = self._read(streams[part], rows[part] - 1, 2)
            before, after = ([leaf[at] for leaf in obs_of(pairs)] for at in (0, 1))
            self._rows["reward"][place.stream[1], place.slot[1]] = rewarder(before, pairs["action"][0], after)

    def tensors(self) -> Tensors:
        """Each stream's rows, oldest first, end to end."""
        lengths = self.added - self._oldest
        slots = np.concatenate([np.arange(*ends) for ends in zip(self._oldest, self.added, strict=True)]) % self._ring
        streams = np.repeat(np.arange(len(lengths)), lengths)
        rows = {name: ring[streams, slots] for name, ring in self._rows.items()}
        return rows | {"lengths": lengths, "unseen": self.added - np.maximum(self._fresh, self._oldest)}

    def restore(self, saved: Tensors) -> None:
        """Into an empty replay, which may have another capacity or number of streams."""
        ends = saved["lengths"].cumsum()
        for old, (length, end) in enumerate(zip(np.minimum(saved["lengths"], self._ring), ends, strict=True)):
            stream = old % len(self.added)
            slots = (self.added[stream] + np.arange(length)) % self._ring
            for name, ring in self._rows.items():
                ring[stream, slots] = saved[name][end - length : end]
            if self.added[stream]:  # it now follows another stream
                self._rows["first"][stream, slots[:1]] = True
            self.added[stream] += length
            self._fresh[stream] = self.added[stream] - saved["unseen"][old]

    def _read(self, streams: np.ndarray, starts: np.ndarray, rows: int) -> tuple[Place, Tensors]:
        place = Place(*np.broadcast_arrays(streams, (starts + np.arange(rows)[:, None]) % self._ring))
        taken = {name: ring[place] for name, ring in self._rows.items()}
        taken["last"][:-1] |= taken["first"][1:]  # an episode that was cut off by stopping the run
        return place, taken
