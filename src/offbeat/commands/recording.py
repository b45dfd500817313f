"""Writing a policy's episodes as demonstrations."""

import itertools
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from offbeat import settings, storage
from offbeat.commands.players import OUT_OF_MEMORY, player_and_source, where_of
from offbeat.data.demos.limit import check_size
from offbeat.data.demos.writing import Format, Trajectory, minari_id, write_demonstrations
from offbeat.envs.layout import Leaves
from offbeat.envs.masks import mask_leaves
from offbeat.envs.sources import EnvLike, EnvSource
from offbeat.envs.stepping import VecEnv, VecStep
from offbeat.errors import InputError, RunError, import_extra, memory_explained
from offbeat.redaction import redacted
from offbeat.sampling.evaluation import evaluate_policy
from offbeat.seeds import Stream, env_seed

_FORMATS: dict[str, Format] = {".npz": "npz", ".csv": "csv", "": "minari"}


@dataclass(frozen=True)
class Recording:
    """It can stand wherever data is wanted: `offbeat.clone(offbeat.record(...))`."""

    path: Path
    episodes: int
    steps: int
    mean_return: float

    def __fspath__(self) -> str:
        return str(self.path)


@memory_explained(RunError, OUT_OF_MEMORY)
def record(
    run: Any,
    *,
    out: str | os.PathLike | None = None,
    format: Format | None = None,
    episodes: int = 20,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    seed: int = 0,
    deterministic: bool = True,
    encoder: Any = None,
    device: str = "cpu",
    timeout: float | None = None,
    trust: bool = False,
) -> Recording:
    """Play whole episodes, on seeds that neither training nor `evaluate` uses, and write them for `clone`.

    Args:
        run: a run's folder, a policy file, or a controller: `path/file.py:name`, a function or a class.
        out: a new .npz or .csv file, or a new folder for a Minari dataset. By default, `demos-N` here.
        format: npz, csv or minari. By default, as `out` ends.
        episodes: how many to play.
        env: an environment with the same spaces. By default, the run's own; a controller needs one.
        env_kwargs: keyword arguments for the environment, on top of the run's. `{}` drops the run's.
        max_episode_steps: cut episodes off at this length. By default, as in the run; "none" lifts its limit.
        seed: picks the episodes, and the actions if they are sampled.
        deterministic: take each action's mode instead of sampling it.
        encoder: for a policy that was trained with one.
        device: where a torch network acts.
        timeout: seconds to wait for a call of the simulator or a reward function. By default, the run's own.
        trust: import the code that the run names, though this user did not make the run. It is remembered.
    """
    episodes = settings.convert("episodes", episodes, int, {"at least": 1})
    seed = settings.convert("seed", seed, int, {"at least": 0})
    where = where_of(run, env, env_kwargs, max_episode_steps, timeout, trust)
    player, source = player_and_source(run, where, seed, encoder, device)
    path, format = _destination(out, settings.convert("format", format, Format | None))
    tape = _Tape()
    result = evaluate_policy(
        player, source, episodes, env_seed(seed, Stream.RECORDING_ENVS), deterministic=deterministic, observer=tape
    )
    played = tape.finished()
    write_demonstrations(path, format, played, tape.envs.obs_layout, tape.envs.action_layout, _registration(source))
    return Recording(path, len(played), sum(len(own.rewards) for own in played), result.mean_return)


def _destination(out: str | os.PathLike | None, format: Format | None) -> tuple[Path, Format]:
    if out is None:
        ending = "-v0" if format == "minari" else f".{format or 'npz'}"
        out = next(name for number in itertools.count(1) if not Path(name := f"demos-{number}{ending}").exists())
    path = Path(out).expanduser()
    by_name = _FORMATS.get(path.suffix.lower())
    if (chosen := format or by_name) is None or (path.suffix and by_name not in (None, chosen)):
        raise InputError(
            f"out (--out) is {str(out)!r}, but must end in .npz or .csv, to match any --format, or be a folder's "
            "name for a Minari dataset."
        )
    if chosen == "minari":
        import_extra("minari", "data")
        minari_id(path)
    is_empty_folder = chosen == "minari" and path.is_dir() and not any(path.iterdir())
    if path.exists() and not is_empty_folder:
        raise InputError(f"{path} exists, and recordings are never overwritten. Choose another --out.")
    return path if is_empty_folder else storage.output_path(path, "out"), chosen


def _registration(source: EnvSource) -> EnvSpec | None:
    """What minari needs to make the environment again, where there is such a thing."""
    spec = source.registration
    if spec is None or not isinstance(spec.entry_point, str):
        return None
    limit = source.max_episode_steps or spec.max_episode_steps
    return replace(spec, kwargs={**spec.kwargs, **redacted(source.kwargs)}, max_episode_steps=limit)


class _Tape:
    """Gathers each environment's steps into trajectories."""

    envs: VecEnv

    def __init__(self) -> None:
        self._whole: list[Trajectory] = []
        self._steps: dict[int, list[tuple[Leaves, Leaves, float, Any]]] = defaultdict(list)
        self._size = 0

    def acting(self, envs: VecEnv, obs: Leaves, actions: Leaves, masks: np.ndarray | None, counts: np.ndarray) -> None:
        self.envs, self._counts = envs, counts
        is_observed = bool(mask_leaves(envs.obs_layout, envs.action_layout))
        self._masks = [None] * envs.count if masks is None or is_observed else masks
        self._obs, self._actions = ([leaf.copy() for leaf in leaves] for leaves in (obs, actions))
        self._size += sum(leaf[counts].nbytes for leaf in (*obs, *actions))
        check_size(self._size, "These episodes")

    def stepped(self, step: VecStep) -> None:
        self._next_obs = step.obs
        for env in np.flatnonzero(self._counts).tolist():
            if env not in step.idle:
                obs, action = ([leaf[env] for leaf in leaves] for leaves in (self._obs, self._actions))
                self._steps[env].append((obs, action, float(step.rewards[env]), self._masks[env]))
        for ending in step.endings:
            if ending.env in self._steps:
                self._close(ending.env, [leaf[0] for leaf in ending.final_obs], ending.terminated, ending.truncated)

    def finished(self) -> list[Trajectory]:
        for env in list(self._steps):  # an episode that never ended
            self._close(env, [leaf[env] for leaf in self._next_obs], terminated=False, truncated=True)
        if all(episode.masks is None for episode in self._whole):
            return self._whole
        return [self._with_masks(episode) for episode in self._whole]

    def _with_masks(self, episode: Trajectory) -> Trajectory:
        """Before the environment's first mask, every action was legal."""
        masks = np.ones((len(episode.rewards), self.envs.action_layout.options), bool)
        if episode.masks is not None:
            masks[-len(episode.masks) :] = episode.masks
        return replace(episode, masks=masks)

    def _close(self, env: int, last: Leaves, terminated: bool, truncated: bool) -> None:
        obs, actions, rewards, masks = zip(*self._steps.pop(env), strict=True)
        stacked = ([np.array(leaf) for leaf in zip(*rows, strict=True)] for rows in ((*obs, last), actions))
        given = [mask for mask in masks if mask is not None]
        legal = np.array(given) if given else None
        self._whole.append(Trajectory(next(stacked), next(stacked), np.array(rewards), terminated, truncated, legal))
