"""A learner and a replay buffer: fresh, from the run's checkpoint, or from the run that `--init` names."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from offbeat import storage
from offbeat.dreamer import defaults
from offbeat.dreamer.config import DreamerConfig
from offbeat.dreamer.learner import Learner
from offbeat.dreamer.replay import ReplayBuffer, Rewarder
from offbeat.dreamer.spec import AgentSpec
from offbeat.errors import InputError, notify
from offbeat.runs.folder import Checkpoint
from offbeat.storage import Tensors


def create(config: DreamerConfig, spec: AgentSpec) -> tuple[Learner, ReplayBuffer]:
    replay = ReplayBuffer(spec, config.envs, defaults.replay_capacity(config, spec), config.batch_length)
    return Learner(config, spec), replay


def restore(config: DreamerConfig, spec: AgentSpec, checkpoint: Checkpoint, run: Path) -> tuple[Learner, ReplayBuffer]:
    learner = Learner(config, spec)
    with _reporting_misfits(run):
        replay = _restore_replay(learner, checkpoint.tensors, checkpoint.header["steps"])
        learner.restore(checkpoint.tensors)
    return learner, replay


def warm_start(
    config: DreamerConfig, spec: AgentSpec, start: Tensors, rewarder: Rewarder | None
) -> tuple[Learner, ReplayBuffer]:
    """From another run's checkpoint, `start`. A `rewarder` gives its transitions the rewards of a new task."""
    learner = Learner(config, spec)
    with _reporting_misfits(config.init):
        replay = _restore_replay(learner, start, steps_done=0)
        learner.adopt(start, is_new_task=rewarder is not None)
    if rewarder is not None:
        replay.relabel(rewarder)
        if replay.largest_reward == 0:
            notify(
                f"{Path(str(config.relabel)).name} gives 0 for every transition of {config.init}, so there is nothing "
                "to learn from them. Check the function, or explore for longer."
            )
    if config.updates and not replay.can_sample:
        raise InputError(
            f"The replay buffer of {config.init} has no sequence of {replay.window} steps. Lower --batch-length."
        )
    return learner, replay


def _restore_replay(learner: Learner, tensors: Tensors, steps_done: int) -> ReplayBuffer:
    """If the saved buffer has action masks, the learner is also readied to predict them."""
    config, saved = learner.config, storage.without_prefix("replay.", tensors)
    saved_size = max(int(saved["lengths"].sum()), config.envs * int(saved["lengths"].max()))
    capacity = defaults.replay_capacity(config, learner.spec, saved_size, steps_done)
    replay = ReplayBuffer(learner.spec, config.envs, capacity, config.batch_length)
    if "mask" in saved and config.masks is not False:
        replay.start_keeping_masks()
        learner.start_predicting_masks()
    replay.restore(saved)
    return replay


@contextlib.contextmanager
def _reporting_misfits(run: object) -> Iterator[None]:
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
