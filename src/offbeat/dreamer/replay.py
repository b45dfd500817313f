"""DreamerV3's replay buffer: a ring of steps for each environment, from which sequences are sampled.

Step t holds an observation, the reward and flags for arriving at it, the model state (h, z) after it, and the action
taken from it. An episode of N transitions is N + 1 steps, of which the last has no action.

Once the environment has given an action mask, each step also holds its action's mask. That is all false where it is
unknown: at an episode's last step, and at the steps from before the first mask.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from offbeat.dreamer.spec import AgentSpec
from offbeat.envs.layout import Leaves
from offbeat.errors import RewardError, notify
from offbeat.storage import Tensors

RewardFunction = Callable[[Leaves, np.ndarray, Leaves], np.ndarray]
"""Computes a batch of rewards from stored observations, raw actions and stored next observations."""

_RELABEL_BATCH_SIZE = 4096
# Frontier sequences are chosen among this many, so that sampling costs the same in a buffer of any size.
_FRONTIER_CANDIDATES = 4096
# `recent_segment` searches this many times its maximum length.
_SEGMENT_SEARCH_FACTOR = 50


class ReplayIndices(NamedTuple):
    """Where sampled steps are stored. Both are (steps, sequences)."""

    env: np.ndarray
    slot: np.ndarray


class Frontier(NamedTuple):
    """Sequences that are drawn by the novelty of their last step, from which imagined rollouts start.

    Novel steps are a handful among thousands, so uniform sampling would seldom let the explorer go on from them.
    """

    sequences: int
    novelty_exponent: float
    seeks_rewards: bool = False
    """Draw half of them by how far that step's reward is above the median, since a sparse reward is as rare."""


def zero_steps(spec: AgentSpec, *shape: int) -> Tensors:
    """An array of zeros for each field of a step, with these leading axes."""
    obs = spec.preprocessor.to_stored(spec.obs.zeros(0))
    return {
        **{f"obs.{i}": np.zeros((*shape, *leaf.shape[1:]), leaf.dtype) for i, leaf in enumerate(obs)},
        "reward": np.zeros(shape, np.float32),
        "first": np.zeros(shape, bool),
        "last": np.zeros(shape, bool),
        "terminal": np.zeros(shape, bool),
        "action": np.zeros((*shape, spec.raw_action_width), np.float32),
        "novelty": np.zeros(shape, np.float32),  # the ensemble's disagreement, when the step was last replayed
        "h": np.zeros((*shape, spec.size.recurrent), np.float32),
        "z": np.zeros((*shape, spec.size.categoricals), np.uint8),
    }


def bytes_per_step(spec: AgentSpec, has_masks: bool) -> int:
    mask_bytes = spec.action.options if has_masks else 0
    return sum(values.nbytes for values in zero_steps(spec, 1).values()) + mask_bytes


def obs_leaves(steps: Mapping[str, np.ndarray]) -> Leaves:
    """The observation's arrays among the fields of some steps."""
    return [values for name, values in steps.items() if name.startswith("obs.")]


class ReplayBuffer:
    """Stores steps, and samples sequences of `batch_length` steps after one that supplies the initial state and action.

    A step's position is the number of steps that its environment added before it. Its slot is that modulo the
    ring's size.
    """

    def __init__(self, spec: AgentSpec, envs: int, capacity: int, batch_length: int) -> None:
        self.sequence_length = batch_length + 1
        self.steps_added = np.zeros(envs, np.int64)
        self.max_abs_reward = 0.0
        self._lacks_final_obs = False
        """Whether logs gave it terminations with no observation after them, which cannot be relabelled."""
        self._spec, self._envs = spec, envs
        self._ring_size = math.ceil(capacity / envs)
        self._rings = zero_steps(spec, envs, self._ring_size)
        self._queue_starts = np.zeros(envs, np.int64)
        """The paper's online queue: in each environment, the position from which no step has been replayed."""

    def __len__(self) -> int:
        return int(self._lengths.sum())

    @property
    def can_sample(self) -> bool:
        return bool(self._lengths.max() >= self.sequence_length)

    @property
    def has_masks(self) -> bool:
        return "mask" in self._rings

    @property
    def _oldest(self) -> np.ndarray:
        """The position of each environment's oldest stored step."""
        return np.maximum(0, self.steps_added - self._ring_size)

    @property
    def _lengths(self) -> np.ndarray:
        return self.steps_added - self._oldest

    def enable_masks(self) -> None:
        """Store action masks from now on."""
        if not self.has_masks:
            self._rings["mask"] = np.zeros((self._envs, self._ring_size, self._spec.action.options), bool)

    def vector_range(self) -> tuple[np.ndarray, np.ndarray]:
        """The minimum and maximum stored value of each entry of the observation's vector part."""
        ranges = [
            self._spec.preprocessor.vector_range([ring[env, :added] for ring in obs_leaves(self._rings)])
            for env, added in enumerate(self.steps_added)
            if added
        ]
        return np.min(ranges, axis=(0, 1)), np.max(ranges, axis=(0, 1))

    def add(self, envs: np.ndarray, obs: Leaves, **fields: np.ndarray | bool) -> None:
        """Append one step for each of these environments. A field that is not given is 0."""
        step = {f"obs.{i}": values for i, values in enumerate(obs)} | fields
        slots = self.steps_added[envs] % self._ring_size
        for name, ring in self._rings.items():
            ring[envs, slots] = step.get(name, 0)
        self.steps_added[envs] += 1
        self.max_abs_reward = float(np.abs(self._rings["reward"][envs, slots]).max(initial=self.max_abs_reward))

    def sample(
        self, batch_size: int, rng: np.random.Generator, frontier: Frontier | None = None
    ) -> tuple[ReplayIndices, Tensors]:
        """Copy (sequence_length, batch_size) steps: the online queue's first, then uniform ones, then a frontier's."""
        count = 0 if frontier is None else frontier.sequences
        envs, starts = self._sample_uniformly(batch_size + (_FRONTIER_CANDIDATES if count else 0), rng)
        if frontier is not None and count:
            probabilities = self._frontier_probabilities(envs[batch_size:], starts[batch_size:], frontier)
            drawn = batch_size + rng.choice(_FRONTIER_CANDIDATES, count, p=probabilities)
            chosen = np.concatenate([np.arange(batch_size - count), drawn])
            envs, starts = envs[chosen], starts[chosen]
        self._fill_from_online_queue(envs, starts)
        return self._read(envs, starts, self.sequence_length)

    def write_back(self, indices: ReplayIndices, fields: Tensors) -> None:
        """Overwrite these fields, such as the model states, in all but the first step of each sampled sequence."""
        for name, values in fields.items():
            self._rings[name][indices.env[1:], indices.slot[1:]] = values

    def recent_segment(self, max_length: int) -> Tensors:
        """(steps, 1): the longest segment of one episode among the first environment's recent steps."""
        end = self.steps_added[0]
        begin = max(self._oldest[0], end - _SEGMENT_SEARCH_FACTOR * max_length)
        is_first = self._rings["first"][0, np.arange(begin, end) % self._ring_size]
        boundaries = np.unique([0, *np.flatnonzero(is_first), len(is_first)])
        lengths = np.minimum(np.diff(boundaries), max_length)
        longest = np.flatnonzero(lengths == lengths.max())[-1]
        _, segment = self._read(np.array([0]), np.array([begin + boundaries[longest]]), lengths[longest])
        return segment

    def transition_ends(self, since: np.ndarray | int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The environment and position of each step that a stored transition leads to, from the positions `since`."""
        envs, positions = self._positions_from(np.maximum(since, self._oldest + 1))
        has_predecessor = ~self._rings["first"][envs, positions % self._ring_size]
        return envs[has_predecessor], positions[has_predecessor]

    def read_transitions(self, envs: np.ndarray, ends: np.ndarray) -> Tensors:
        """The observations and actions, (2, N, ...), of the steps before and at these `transition_ends`."""
        slots = (ends + np.array([[-1], [0]])) % self._ring_size
        return {name: ring[envs, slots] for name, ring in self._rings.items() if name.startswith(("obs.", "action"))}

    def relabel(self, reward_function: RewardFunction) -> None:
        """Replace every reward. A step that no stored transition leads to gets 0."""
        envs, positions = self._positions_from(self._oldest)
        self._rings["reward"][envs, positions % self._ring_size] = 0

        envs, ends = self.transition_ends()
        for begin in range(0, len(ends), _RELABEL_BATCH_SIZE):
            part = slice(begin, begin + _RELABEL_BATCH_SIZE)
            pairs = self.read_transitions(envs[part], ends[part])
            obs, next_obs = ([leaf[i] for leaf in obs_leaves(pairs)] for i in range(2))
            rewards = reward_function(obs, pairs["action"][0], next_obs)
            self._rings["reward"][envs[part], ends[part] % self._ring_size] = rewards
        self.max_abs_reward = float(np.abs(self._rings["reward"]).max())

    def state_dict(self) -> Tensors:
        """Every environment's steps, oldest first and end to end, with their number and how many are still queued."""
        envs, positions = self._positions_from(self._oldest)
        slots = positions % self._ring_size
        steps = {name: ring[envs, slots] for name, ring in self._rings.items()}
        queued = self.steps_added - np.maximum(self._queue_starts, self._oldest)
        if self._lacks_final_obs:
            steps["lacks_final_obs"] = np.array(True)
        return steps | {"lengths": self._lengths, "unseen": queued}

    def load_state_dict(self, saved: Tensors) -> None:
        """Append a saved buffer, whose capacity and number of environments may differ from this one's."""
        lengths = np.minimum(saved["lengths"], self._ring_size)
        ends = saved["lengths"].cumsum()
        for saved_env, (length, end) in enumerate(zip(lengths, ends, strict=True)):
            env = saved_env % self._envs
            slots = (self.steps_added[env] + np.arange(length)) % self._ring_size
            for name, ring in self._rings.items():
                is_unknown = name == "mask" and name not in saved
                ring[env, slots] = False if is_unknown else saved[name][end - length : end]
            if self.steps_added[env]:  # these steps now follow another environment's
                self._rings["first"][env, slots[:1]] = True
            self.steps_added[env] += length
            self._queue_starts[env] = self.steps_added[env] - saved["unseen"][saved_env]
        self.max_abs_reward = float(np.abs(saved["reward"]).max(initial=self.max_abs_reward))
        self._lacks_final_obs |= "lacks_final_obs" in saved

    def _sample_uniformly(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The environments and start positions of `count` sequences, uniform over all that are stored."""
        sequences_per_env = np.maximum(0, self._lengths - self.sequence_length + 1)
        ends = sequences_per_env.cumsum()
        draws = rng.integers(ends[-1], size=count)
        envs = np.searchsorted(ends, draws, side="right")
        offsets = draws - (ends - sequences_per_env)[envs]
        return envs, self._oldest[envs] + offsets

    def _frontier_probabilities(self, envs: np.ndarray, starts: np.ndarray, frontier: Frontier) -> np.ndarray:
        last_steps = envs, (starts + self.sequence_length - 1) % self._ring_size
        novelty, rewards = (self._rings[name][last_steps].astype(np.float64) for name in ("novelty", "reward"))
        priorities = novelty**frontier.novelty_exponent + 1e-300  # uniform while every novelty is 0
        by_novelty, excess = priorities / priorities.sum(), np.maximum(rewards - np.median(rewards), 0)
        if not (frontier.seeks_rewards and excess.any()):
            return np.asarray(by_novelty)
        return np.asarray((by_novelty + excess / excess.sum()) / 2)

    def _fill_from_online_queue(self, envs: np.ndarray, starts: np.ndarray) -> None:
        """Replace the first sampled sequences, in place, with as many as there are that were never replayed."""
        self._queue_starts = np.maximum(self._queue_starts, self._oldest)
        for i in range(len(envs)):
            queued = self.steps_added - self._queue_starts
            env = queued.argmax()
            if queued[env] < self.sequence_length:
                break
            envs[i], starts[i] = env, self._queue_starts[env]
            self._queue_starts[env] += self.sequence_length - 1  # its last step is the next sequence's context

    def _positions_from(self, begins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The environment and position of every step from `begins` on, by environment and oldest first."""
        positions = [np.arange(begin, end) for begin, end in zip(begins, self.steps_added, strict=True)]
        return np.repeat(np.arange(self._envs), list(map(len, positions))), np.concatenate(positions)

    def _read(self, envs: np.ndarray, starts: np.ndarray, length: int) -> tuple[ReplayIndices, Tensors]:
        slots = (starts + np.arange(length)[:, None]) % self._ring_size
        indices = ReplayIndices(*np.broadcast_arrays(envs, slots))
        steps = {name: ring[indices] for name, ring in self._rings.items()}
        steps["last"][:-1] |= steps["first"][1:]  # an episode that was cut off by stopping the run
        return indices, steps


def wrap_reward_function(function: Callable[[Any, Any, Any], Any], name: str, spec: AgentSpec) -> RewardFunction:
    """Adapt and check a user's function of `(obs, action, next_obs)`, batched as in a vector environment."""
    if spec.action_repeat > 1:
        notify(f"{name} is called once for each action chosen, so its next_obs is {spec.action_repeat} transitions on.")

    def compute_rewards(obs: Leaves, raw_actions: np.ndarray, next_obs: Leaves) -> np.ndarray:
        result = function(
            spec.obs.join(spec.preprocessor.from_stored(obs)),
            spec.action.join(spec.to_env(raw_actions)),
            spec.obs.join(spec.preprocessor.from_stored(next_obs)),
        )
        return _check_rewards(result, len(raw_actions), name)

    return compute_rewards


def _check_rewards(result: Any, count: int, function_name: str) -> np.ndarray:
    """Return a reward function's result as a (count,) array, or raise RewardError."""
    try:
        rewards = np.asarray(result, np.float64)
    except (TypeError, ValueError):
        rewards = np.array(np.nan)
    if rewards.shape not in ((count,), (count, 1)):
        description = f"shape {rewards.shape}" if rewards.ndim else f"{result!r:.80}"
        raise RewardError(
            f"{function_name} returned {description} for {count} transitions. Return one reward for each."
        )

    rewards = rewards.ravel()
    fits_float32 = np.abs(rewards) < np.finfo(np.float32).max
    if not fits_float32.all():
        index = fits_float32.argmin()
        raise RewardError(f"{function_name} returned {rewards[index]} for transition {index} of a batch.")
    return rewards
