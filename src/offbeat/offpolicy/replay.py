"""The replay buffer: a ring of rows for each environment, in which every observation is stored once.

A row holds an observation and, unless it is the last of its episode, the action and reward that followed. So a
transition's next observation is always in the next row, at a truncation too. Rows are numbered from the start of the
run. Frames are stacked when they are read, and nothing is normalised, so a stored row never goes stale.
"""

import math
from dataclasses import dataclass

import numpy as np

from offbeat.envs.layout import Leaves
from offbeat.errors import RunError
from offbeat.policies.inputs import concatenate_ranges
from offbeat.policies.spec import PolicySpec
from offbeat.sampling.rollout import Rollout
from offbeat.storage import Tensors

_STILL_OPEN = np.iinfo(np.int64).max
# A checkpoint holds the rows in pieces, and each is freed as it is restored.
_PIECE_BYTES = 2**25
_MAX_SAMPLING_ATTEMPTS = 1000


@dataclass(frozen=True, kw_only=True)
class Transitions:
    """T consecutive steps of N environments. Arrays are (T, N, ...)."""

    obs: Leaves
    next_obs: Leaves
    """Single preprocessed frames, each flattened to one axis."""
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    done: np.ndarray
    """The episode ends here, for any reason."""
    valid: np.ndarray
    """False where the environment only reset."""
    is_whole: np.ndarray
    """False at an end where what followed is unknown. That step's observation is then kept as the final one."""
    extras: np.ndarray
    """(T, N, columns): what hindsight relabelling needs to know about each step."""
    masks: np.ndarray | None = None
    next_masks: np.ndarray | None = None
    costs: np.ndarray | None = None

    @staticmethod
    def from_rollout(rollout: Rollout, frames: int) -> "Transitions":
        """`extras` is the rollout's `info`. `frames` is the number in each of its observations."""
        obs, next_obs = [], []
        for leaf, final_leaf in zip(rollout.obs, rollout.final_obs, strict=True):
            frame_size = math.prod(leaf.shape[2:]) // frames
            newest = leaf.reshape(*leaf.shape[:2], frames, frame_size)[:, :, -1]
            following = newest[1:].copy()
            following[rollout.done] = final_leaf.reshape(len(final_leaf), frames, frame_size)[:, -1]
            obs.append(newest[:-1])
            next_obs.append(following)

        is_whole, next_masks = np.ones_like(rollout.valid), rollout.next_masks
        if next_masks is not None:  # without its mask, a final observation's value could be an illegal action's
            has_mask = np.asarray(next_masks.any(axis=2))
            is_whole, next_masks = has_mask | rollout.terminated, next_masks | ~has_mask[:, :, None]
        return Transitions(
            obs=obs,
            next_obs=next_obs,
            actions=rollout.actions,
            rewards=rollout.rewards,
            terminated=rollout.terminated,
            done=rollout.done,
            valid=rollout.valid,
            is_whole=is_whole,
            extras=rollout.info,
            masks=rollout.masks,
            next_masks=next_masks,
            costs=rollout.costs,
        )


def _column_types(spec: PolicySpec, n_extras: int) -> dict[str, tuple[tuple[int, ...], np.dtype | type]]:
    """The shape and dtype of what each column holds for one row."""
    preprocessor, action = spec.preprocessor, spec.action
    frames = {
        f"obs.{index}": ((math.prod(leaf.shape) // preprocessor.frames,), leaf.dtype)
        for index, leaf in enumerate(preprocessor.output_layout.leaves)
    }
    return {
        **frames,
        "actions": ((action.n_continuous + len(action.choice_sizes),), np.float32),
        "rewards": ((), np.float64),
        "terminated": ((), bool),
        "extras": ((n_extras,), np.float64),
        "is_illegal": ((action.options if spec.obeys_masks else 0,), bool),
        "first_row": ((), np.int64),
        "last_row": ((), np.int64),
        **({"costs": ((), np.float64)} if spec.has_cost_critics else {}),
    }


def bytes_per_row(spec: PolicySpec, n_extras: int) -> int:
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in _column_types(spec, n_extras).values())


class ReplayBuffer:
    """Keeps the latest `capacity` rows of each of `n_envs` environments. Memory is taken as they are written.

    Methods address rows by two integer arrays that broadcast together, `rows` and `envs`.
    """

    def __init__(self, spec: PolicySpec, capacity: int, n_envs: int, n_extras: int = 0) -> None:
        self.capacity, self._n_envs, self.has_costs = capacity, n_envs, spec.has_cost_critics
        self._frames, self._leaves = spec.preprocessor.frames, spec.preprocessor.output_layout.leaves
        self._columns = {
            name: np.zeros((capacity * n_envs, *shape), dtype)
            for name, (shape, dtype) in _column_types(spec, n_extras).items()
        }
        self._cursors = np.zeros(n_envs, np.int64)
        """Each environment's row for its next step. In mid-episode, that row already holds the observation."""
        self._episode_starts = np.zeros(n_envs, np.int64)

    def __len__(self) -> int:
        return int(np.minimum(self._cursors, self.capacity).sum())

    @property
    def rows_added(self) -> np.ndarray:
        """In each environment, since the start of the run."""
        return self._cursors

    def add(self, transitions: Transitions) -> None:
        """Append steps that follow on from the last ones. They must take fewer than `capacity` rows."""
        valid, done, is_whole = transitions.valid, transitions.done, transitions.is_whole
        n_rows = valid.astype(np.int64) + (done & is_whole)
        next_free = self._cursors + n_rows.cumsum(axis=0)
        all_rows = next_free - n_rows
        starts = np.maximum.accumulate(np.vstack([self._episode_starts, np.where(done, next_free, 0)]), axis=0)
        all_envs = np.broadcast_to(np.arange(self._n_envs), valid.shape)

        # The next observations first: in mid-episode, the following step then writes the same row in full.
        has_next = valid & is_whole
        next_index = self._index(all_rows[has_next] + 1, all_envs[has_next])
        self._write_observations(next_index, has_next, transitions.next_obs, transitions.next_masks)
        index = self._index(all_rows[valid], all_envs[valid])
        self._write_observations(index, valid, transitions.obs, transitions.masks)
        for name in self._columns.keys() & {"actions", "rewards", "costs", "terminated", "extras"}:
            self._columns[name][index] = getattr(transitions, name)[valid]
        self._columns["first_row"][index] = starts[:-1][valid]
        self._columns["last_row"][index] = _STILL_OPEN

        self._cursors, self._episode_starts = next_free[-1], starts[-1]
        self._close_episodes(starts[:-1][done], next_free[done] - 1, all_envs[done])

    def abandon_episodes(self, envs: np.ndarray) -> None:
        """End these environments' episodes at their latest observations, as if they had been truncated."""
        envs = envs[self._episode_starts[envs] < self._cursors[envs]]
        self._cursors[envs] += 1
        self._close_episodes(self._episode_starts[envs], self._cursors[envs] - 1, envs)
        self._episode_starts[envs] = self._cursors[envs]

    def sample_rows(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The `rows` and `envs` of transitions, drawn uniformly with replacement."""
        lowest = self._lowest_readable_rows()
        span = max(1, int((self._cursors - lowest).max()))
        found = np.empty((2, 0), np.int64)
        for _ in range(_MAX_SAMPLING_ATTEMPTS):
            offsets, envs = np.divmod(rng.integers(span * self._n_envs, size=count + count // 8), self._n_envs)
            rows = lowest[envs] + offsets
            is_transition = rows < self.last_rows(rows, envs)
            found = np.hstack([found, [rows[is_transition], envs[is_transition]]])
            if found.shape[1] >= count:
                return found[0, :count], found[1, :count]
        raise RunError(
            "The replay buffer holds no transition to learn from: every episode was truncated after one step, with "
            "no action mask for its final observation. If such an episode is over, return terminated=True."
        )

    def transition_rows(self, since: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        """The `envs` and `rows` of all stored transitions, from each environment's row `since` on."""
        lowest = np.maximum(since, self._lowest_readable_rows())
        counts = np.maximum(self._cursors - lowest, 0)
        envs, rows = np.arange(self._n_envs).repeat(counts), concatenate_ranges(lowest, counts)
        is_transition = rows < self.last_rows(rows, envs)
        return envs[is_transition], rows[is_transition]

    def read(self, column: str, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        """The rows' `actions`, `rewards`, `costs`, `terminated`, `extras` or `is_illegal`, or frames `obs.INDEX`."""
        return self._columns[column].take(self._index(rows, envs), axis=0)

    def last_rows(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        """The row of the latest observation in each row's episode."""
        return np.minimum(self.read("last_row", rows, envs), self._cursors[envs])

    def observations(self, rows: np.ndarray, envs: np.ndarray, steps_ahead: np.ndarray | int = 0) -> Leaves:
        """The stacked observations `steps_ahead` after these transitions, as a sampler preprocessed them."""
        stack_rows = (rows + steps_ahead)[:, None]
        if self._frames > 1:
            first_rows = self.read("first_row", rows, envs)
            stack_rows = np.maximum(stack_rows + np.arange(1 - self._frames, 1), first_rows[:, None])
        return [
            self.read(f"obs.{index}", stack_rows, envs[:, None]).reshape(len(rows), *leaf.shape)
            for index, leaf in enumerate(self._leaves)
        ]

    def tensors(self) -> Tensors:
        """Views of the rows that have been written."""
        tensors = {"cursors": self._cursors, "episode_starts": self._episode_starts}
        n_written = min(self.capacity, int(self._cursors.max()) + 1) * self._n_envs
        for name, column in self._columns.items():
            piece_length = max(1, _PIECE_BYTES // max(1, column[0].nbytes))
            for start in range(0, n_written, piece_length):
                tensors[f"{name}@{start}"] = column[start : min(start + piece_length, n_written)]
        return tensors

    def restore(self, saved: Tensors, prefix: str) -> None:
        """Move the `tensors()` that are under `prefix` out of `saved`, and end the episodes that were under way."""
        self._cursors, self._episode_starts = saved.pop(f"{prefix}cursors"), saved.pop(f"{prefix}episode_starts")
        for key in [key for key in saved if key.startswith(prefix)]:
            name, start = key.removeprefix(prefix).split("@")
            piece = saved.pop(key)
            self._columns[name][int(start) : int(start) + len(piece)] = piece
        self.abandon_episodes(np.arange(self._n_envs))

    def _index(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        return rows % self.capacity * self._n_envs + envs

    def _oldest_rows(self) -> np.ndarray:
        return np.maximum(self._cursors + 1 - self.capacity, 0)

    def _lowest_readable_rows(self) -> np.ndarray:
        oldest = self._oldest_rows()
        return np.where(oldest > 0, oldest + self._frames - 1, 0)  # the frames before it must be there too

    def _write_observations(self, index: np.ndarray, steps: np.ndarray, obs: Leaves, masks: np.ndarray | None) -> None:
        for leaf_index, leaf in enumerate(obs):
            self._columns[f"obs.{leaf_index}"][index] = leaf[steps]
        self._columns["is_illegal"][index] = False if masks is None else ~masks[steps]

    def _close_episodes(self, first_rows: np.ndarray, last_rows: np.ndarray, envs: np.ndarray) -> None:
        first_rows = np.maximum(first_rows, self._oldest_rows()[envs])
        lengths = last_rows + 1 - first_rows
        index = self._index(concatenate_ranges(first_rows, lengths), envs.repeat(lengths))
        self._columns["last_row"][index] = last_rows.repeat(lengths)
