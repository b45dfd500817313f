"""Writing a policy's episodes as demonstrations."""

import itertools
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.envs.registration import EnvSpec

from offbeat import settings, storage
from offbeat.commands.acting import OUT_OF_MEMORY, containing_run, resolve_env_options, resolve_policy
from offbeat.data.demos.writing import Format, Trajectory, minari_id, write_demonstrations
from offbeat.data.limits import check_dataset_size
from offbeat.envs.layout import Leaves
from offbeat.envs.masks import mask_leaves
from offbeat.envs.sources import EnvLike, EnvSource
from offbeat.envs.vec_env import VecEnv, VecStep
from offbeat.errors import InputError, RunError, explain_out_of_memory, import_extra
from offbeat.redaction import redacted
from offbeat.sampling.evaluation import evaluate_policy
from offbeat.seeds import Stream, env_seed

_FORMATS: dict[str, Format] = {".npz": "npz", ".csv": "csv", "": "minari"}


@dataclass(frozen=True)
class Recording:
    """What `record` wrote. It can stand wherever data is wanted: `offbeat.clone(offbeat.record(...))`."""

    path: Path
    episodes: int
    steps: int
    mean_return: float

    def __fspath__(self) -> str:
        return str(self.path)


@explain_out_of_memory(RunError, OUT_OF_MEMORY)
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
    """Run whole episodes, on seeds that neither training nor `evaluate` uses, and write them as logs.

    Args:
        run: a run's folder, a policy file, or a controller: `path/file.py:name`, a function or a class.
        out: a new .npz or .csv file, or a new folder for a Minari dataset. By default, `demos-N` here.
        format: npz, csv or minari. By default, as `out` ends.
        episodes: the number of episodes.
        env: an environment with the same spaces. By default, the run's; a controller needs one.
        env_kwargs: keyword arguments for the environment, on top of the run's. `{}` drops the run's.
        max_episode_steps: truncate episodes at this length. By default, as in the run; "none" lifts its limit.
        seed: the seed of the episodes, and of the actions if they are sampled.
        deterministic: take the mode of the action distribution instead of sampling it.
        encoder: the custom encoder that the policy was trained with, if any.
        device: the torch device, for a policy that needs torch.
        timeout: seconds to wait for a call of the simulator or a reward function. By default, as in the run.
        trust: import the code that the run names, even if this user did not make the run. It is remembered.
    """
    episodes = settings.convert("episodes", episodes, int, {"at least": 1})
    seed = settings.convert("seed", seed, int, {"at least": 0})
    options = resolve_env_options(
        containing_run(run),
        env,
        env_kwargs=env_kwargs,
        max_episode_steps=max_episode_steps,
        timeout=timeout,
        trust=trust,
    )
    policy, source = resolve_policy(run, options, seed, encoder, device)
    path, format = _destination(out, settings.convert("format", format, Format | None))

    recorder = _TrajectoryRecorder()
    first_seed = env_seed(seed, Stream.RECORDING_ENVS)
    evaluation = evaluate_policy(
        policy, source, episodes, first_seed, deterministic=deterministic, observer=recorder, on_logp=recorder.note_logp
    )
    trajectories, envs = recorder.trajectories(), recorder.envs
    write_demonstrations(path, format, trajectories, envs.obs_layout, envs.action_layout, _registration(source))
    steps = sum(len(trajectory.rewards) for trajectory in trajectories)
    return Recording(path, len(trajectories), steps, evaluation.mean_return)


def _destination(out: str | os.PathLike | None, format: Format | None) -> tuple[Path, Format]:
    if out is None:
        ending = "-v0" if format == "minari" else f".{format or 'npz'}"
        out = next(name for number in itertools.count(1) if not Path(name := f"demos-{number}{ending}").exists())
    path = Path(out).expanduser()
    by_suffix = _FORMATS.get(path.suffix.lower())
    if (chosen := format or by_suffix) is None or (path.suffix and by_suffix not in (None, chosen)):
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


class _Transition(NamedTuple):
    obs: Leaves
    action: Leaves
    reward: float
    mask: np.ndarray | None
    logp: float
    """NaN if it is unknown."""


class _TrajectoryRecorder:
    """Gathers each environment's steps into trajectories."""

    envs: VecEnv

    def __init__(self) -> None:
        self._finished: list[Trajectory] = []
        self._open_episodes: dict[int, list[_Transition]] = defaultdict(list)
        self._bytes = 0
        self._logp: np.ndarray | None = None

    def note_logp(self, logp: np.ndarray) -> None:
        self._logp = logp

    def before_step(
        self, envs: VecEnv, obs: Leaves, actions: Leaves, masks: np.ndarray | None, counts: np.ndarray
    ) -> None:
        self.envs, self._is_recorded = envs, counts
        is_observed = bool(mask_leaves(envs.obs_layout, envs.action_layout))
        self._masks = [None] * envs.count if masks is None or is_observed else masks
        self._obs = [leaf.copy() for leaf in obs]
        self._actions = [leaf.copy() for leaf in actions]
        self._bytes += sum(leaf[counts].nbytes for leaf in (*obs, *actions))
        check_dataset_size(self._bytes, "These episodes")

    def after_step(self, step: VecStep) -> None:
        self._next_obs = step.obs
        logp, self._logp = np.full(self.envs.count, np.nan) if self._logp is None else self._logp, None
        for env in np.flatnonzero(self._is_recorded).tolist():
            if env not in step.idle:
                obs = [leaf[env] for leaf in self._obs]
                action = [leaf[env] for leaf in self._actions]
                self._open_episodes[env].append(
                    _Transition(obs, action, float(step.rewards[env]), self._masks[env], logp[env])
                )
        for ending in step.episode_ends:
            if ending.env in self._open_episodes:
                self._finish_episode(
                    ending.env, [leaf[0] for leaf in ending.final_obs], ending.terminated, ending.truncated
                )

    def trajectories(self) -> list[Trajectory]:
        for env in list(self._open_episodes):  # an episode that never ended
            self._finish_episode(env, [leaf[env] for leaf in self._next_obs], terminated=False, truncated=True)
        if all(episode.masks is None for episode in self._finished):
            return self._finished
        return [self._with_masks(episode) for episode in self._finished]

    def _with_masks(self, episode: Trajectory) -> Trajectory:
        """Before the environment's first mask, every action was legal."""
        masks = np.ones((len(episode.rewards), self.envs.action_layout.options), bool)
        if episode.masks is not None:
            masks[-len(episode.masks) :] = episode.masks
        return replace(episode, masks=masks)

    def _finish_episode(self, env: int, final_obs: Leaves, terminated: bool, truncated: bool) -> None:
        transitions = self._open_episodes.pop(env)
        obs = _stack([*(transition.obs for transition in transitions), final_obs])
        actions = _stack([transition.action for transition in transitions])
        rewards = np.array([transition.reward for transition in transitions])
        masks = [transition.mask for transition in transitions if transition.mask is not None]
        logp = np.array([transition.logp for transition in transitions])
        self._finished.append(
            Trajectory(obs, actions, rewards, terminated, truncated, logp, np.array(masks) if masks else None)
        )


def _stack(steps: list[Leaves]) -> Leaves:
    return [np.array(leaf) for leaf in zip(*steps, strict=True)]
