"""Saving a learner and its replay buffer, and making them afresh or from a checkpoint.

Loading is strict, so that a missing or renamed tensor is never left at its initial values.
"""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from offbeat import storage
from offbeat.dreamer import defaults
from offbeat.dreamer.config import DreamerConfig
from offbeat.dreamer.learner import Learner
from offbeat.dreamer.migration import with_explorer
from offbeat.dreamer.preprocessing import ObsScaling
from offbeat.dreamer.replay import ReplayBuffer, RewardFunction
from offbeat.dreamer.spec import AgentSpec
from offbeat.errors import InputError, notify
from offbeat.policies.torch_utils import copy_into, to_numpy
from offbeat.runs.folder import Checkpoint
from offbeat.storage import Tensors

_TASK_PREFIXES = ("task.", "world.reward.")
_EXPLORATION_PREFIXES = ("ensemble.", "bonus_head.", "explorer.")


class Start(NamedTuple):
    """What a new run begins with."""

    init: Tensors | None
    """The checkpoint of another run."""
    demos: Tensors | None
    """Logs, in the form of a replay buffer's `state_dict`."""


def to_tensors(learner: Learner, replay: ReplayBuffer) -> Tensors:
    """All the tensors of a checkpoint."""
    tensors = {
        **storage.with_prefix("weights.", to_numpy(learner.networks.state_dict())),
        **storage.with_prefix("optimiser.", to_numpy(learner.optimiser.state_dict())),
        **storage.with_prefix("replay.", replay.state_dict()),
        **learner.networks.world.encoder.scaling.to_tensors(),
        "updates": np.array(learner.updates),
    }
    if learner.reward_unit != 1:
        tensors["reward_unit"] = np.array(learner.reward_unit)
    return tensors


def restore(config: DreamerConfig, spec: AgentSpec, checkpoint: Checkpoint, run: Path) -> tuple[Learner, ReplayBuffer]:
    """The learner and the replay buffer as they were at the run's checkpoint."""
    learner, saved = Learner(config, spec), checkpoint.tensors
    with _reporting_mismatches(run):
        replay = _fill_replay(learner, [storage.without_prefix("replay.", saved)], checkpoint.header["steps"])
        saved = with_explorer(saved, learner.networks)
        _load_strictly(learner.networks.state_dict(), storage.without_prefix("weights.", saved))
        _load_strictly(learner.optimiser.state_dict(), storage.without_prefix("optimiser.", saved))
        _load_units(learner, saved)
        learner.updates = int(saved["updates"])
    return learner, replay


def create(
    config: DreamerConfig, spec: AgentSpec, start: Start, reward_function: RewardFunction | None
) -> tuple[Learner, ReplayBuffer]:
    """A new run's learner and replay buffer. A `reward_function` relabels the earlier transitions for a new task."""
    learner = Learner(config, spec)
    parts = [] if start.init is None else [storage.without_prefix("replay.", start.init)]
    with _reporting_mismatches(config.init):
        replay = _fill_replay(learner, parts if start.demos is None else [*parts, start.demos], steps_done=0)
        if start.init is not None:
            _load_pretrained(learner, start.init, is_new_task=reward_function is not None)

    origin = config.init or "the demonstrations"
    if reward_function is not None:
        replay.relabel(reward_function)
        if replay.max_abs_reward == 0:
            notify(
                f"{Path(str(config.relabel)).name} gives 0 for every transition of {origin}, so there is nothing "
                "to learn from them. Check the function, or explore for longer."
            )
    if config.updates and not replay.can_sample:
        raise InputError(f"There is no sequence of {replay.sequence_length} steps in {origin}. Lower --batch-length.")
    return learner, replay


def _fill_replay(learner: Learner, parts: list[Tensors], steps_done: int) -> ReplayBuffer:
    """A replay buffer that holds these saved ones. If any has action masks, also give the learner its mask head."""
    config = learner.config
    stored_steps = sum(max(int(part["lengths"].sum()), config.envs * int(part["lengths"].max())) for part in parts)
    capacity = defaults.replay_capacity(config, learner.spec, stored_steps, steps_done)
    replay = ReplayBuffer(learner.spec, config.envs, capacity, config.batch_length)
    if any("mask" in part for part in parts) and config.masks is not False:
        replay.enable_masks()
        learner.enable_masks()
    for part in parts:
        replay.load_state_dict(part)
    return replay


def _load_pretrained(learner: Learner, saved: Tensors, *, is_new_task: bool) -> None:
    """Load another run's world model and, unless the task is new, its reward predictor, actor and critic.

    Its ensemble and explorer depend on its settings, so each is loaded only if its shapes match.
    """
    tensors, weights = learner.networks.state_dict(), storage.without_prefix("weights.", saved)
    skipped = [prefix for prefix in _EXPLORATION_PREFIXES if _first_mismatch(tensors, weights, prefix)]
    if is_new_task:
        skipped += _TASK_PREFIXES
    if learner.networks.mask_head is None or "replay.mask" not in saved:
        skipped.append("mask_head.")
    _load_strictly(tensors, weights, tuple(skipped))

    _load_units(learner, saved)
    if is_new_task:
        learner.reward_unit = 1.0


def _load_units(learner: Learner, saved: Tensors) -> None:
    learner.networks.world.encoder.scaling = ObsScaling.from_tensors(saved, learner.spec.preprocessor.vector_width)
    learner.reward_unit = float(saved.get("reward_unit", 1))


def _load_strictly(tensors: Mapping[str, Tensor], saved: Tensors, skipped_prefixes: tuple[str, ...] = ()) -> None:
    """Copy `saved` into `tensors`, or raise ValueError unless they have the same names and shapes."""
    targets = {name: tensor for name, tensor in tensors.items() if not name.startswith(skipped_prefixes)}
    sources = {name: array for name, array in saved.items() if not name.startswith(skipped_prefixes)}
    if mismatch := _first_mismatch(targets, sources):
        raise ValueError(mismatch)
    copy_into(targets, sources)


def _first_mismatch(tensors: Mapping[str, Tensor], saved: Tensors, prefix: str = "") -> str | None:
    """Describe the first difference in names or shapes, among the names that start with `prefix`."""
    for name in sorted(tensors.keys() | saved.keys()):
        if not name.startswith(prefix):
            continue
        if name not in saved:
            return f"{name} is missing"
        if name not in tensors:
            return f"{name} has no place in the networks"
        if saved[name].shape != tensors[name].shape:
            return f"{name} has shape {saved[name].shape}, not {tuple(tensors[name].shape)}"
    return None


@contextlib.contextmanager
def _reporting_mismatches(run: Path | str | None) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (KeyError, ValueError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"The checkpoint of {run} does not fit that run's settings: {reason}. Restore it, or config.json, from a "
            "copy."
        ) from error
