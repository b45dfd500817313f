"""Writes recorded episodes as flat NPZ arrays, as CSV or as a Minari dataset."""

import csv
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from gymnasium.envs.registration import EnvSpec

from offbeat import storage
from offbeat.data.demos.formats.minari import minari_root
from offbeat.data.demos.heuristics import RECORDED_LOG_PROBABILITY
from offbeat.data.limits import MAX_COLUMNS
from offbeat.envs.layout import Layout, Leaves, make_layout
from offbeat.envs.spaces import without_text
from offbeat.envs.vec_env import MASK_KEY
from offbeat.errors import InputError, import_extra

Format = Literal["npz", "csv", "minari"]
_MINARI_ID = re.compile(r"[\w/-]+-v\d+")


@dataclass(frozen=True)
class Trajectory:
    """An episode: T actions, as the environment took them, and the T + 1 observations around them."""

    obs: Leaves
    actions: Leaves
    rewards: np.ndarray
    terminated: bool
    truncated: bool
    logp: np.ndarray
    """Of each action, or NaN where that is unknown."""
    masks: np.ndarray | None = None
    """(T, discrete actions), if the policy obeyed action masks that are no part of the observation."""

    @property
    def terminations(self) -> np.ndarray:
        return self._flag_last_step(self.terminated)

    @property
    def truncations(self) -> np.ndarray:
        return self._flag_last_step(self.truncated)

    def _flag_last_step(self, value: bool) -> np.ndarray:
        flags = np.zeros(len(self.rewards), bool)
        flags[-1:] = value
        return flags


def write_demonstrations(
    path: Path,
    file_format: Format,
    episodes: Sequence[Trajectory],
    obs_layout: Layout,
    action_layout: Layout,
    env_spec: EnvSpec | None,
) -> None:
    """Write the episodes atomically. Only a Minari dataset stores `env_spec`."""
    if file_format == "minari":
        _write_minari(path, episodes, obs_layout, action_layout, env_spec)
        return
    write = _write_npz if file_format == "npz" else _write_csv
    with storage.replacing(path) as partial_path, storage.writing(path):
        write(partial_path, episodes, obs_layout, action_layout)


def _write_npz(path: Path, episodes: Sequence[Trajectory], obs_layout: Layout, action_layout: Layout) -> None:
    arrays: dict[str, Any] = {}
    for index, name in enumerate(_leaf_names(obs_layout, "observations", "/")):
        arrays[name] = np.concatenate([episode.obs[index][:-1] for episode in episodes])
        arrays[f"next_{name}"] = np.concatenate([episode.obs[index][1:] for episode in episodes])
    for index, name in enumerate(_leaf_names(action_layout, "actions", "/")):
        arrays[name] = np.concatenate([episode.actions[index] for episode in episodes])
    if episodes[0].masks is not None:
        arrays[MASK_KEY] = np.concatenate([episode.masks for episode in episodes if episode.masks is not None])
    if _have_logp(episodes):
        arrays[RECORDED_LOG_PROBABILITY] = np.concatenate([episode.logp for episode in episodes])
    arrays["rewards"] = np.concatenate([episode.rewards for episode in episodes])
    arrays["terminals"] = np.concatenate([episode.terminations for episode in episodes])
    truncations = np.concatenate([episode.truncations for episode in episodes])
    arrays["timeouts"] = truncations & ~arrays["terminals"]  # d3rlpy refuses a step that has both flags
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)


def _write_csv(path: Path, episodes: Sequence[Trajectory], obs_layout: Layout, action_layout: Layout) -> None:
    # A space's keys always follow a prefix, so that no spreadsheet takes one for a formula.
    has_logp = _have_logp(episodes)
    header = ["episode", "step", *_csv_names(obs_layout, "obs"), *_csv_names(action_layout, "action")]
    if episodes[0].masks is not None:
        header += [f"{MASK_KEY}_{index}" for index in range(action_layout.options)]
    header += [
        "reward",
        "terminated",
        "truncated",
        *[RECORDED_LOG_PROBABILITY] * has_logp,
        *_csv_names(obs_layout, "next_obs"),
    ]
    if len(header) > MAX_COLUMNS:
        raise InputError(f"A CSV may have {MAX_COLUMNS:,} columns, and this would have more. Record to an .npz file.")

    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        for episode_id, episode in enumerate(episodes):
            steps = len(episode.rewards)
            columns = [np.full(steps, episode_id), np.arange(steps)]
            columns += [leaf[:-1] for leaf in episode.obs]
            columns += episode.actions
            if episode.masks is not None:
                columns.append(episode.masks.astype(int))
            columns += [episode.rewards, episode.terminations.astype(int), episode.truncations.astype(int)]
            columns += [episode.logp] * has_logp + [leaf[1:] for leaf in episode.obs]
            writer.writerows(np.hstack([column.reshape(steps, -1).astype(str) for column in columns]).tolist())


def _write_minari(
    path: Path, episodes: Sequence[Trajectory], obs_layout: Layout, action_layout: Layout, env_spec: EnvSpec | None
) -> None:
    minari = import_extra("minari", "data")
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    numeric_layout = make_layout(without_text(obs_layout.space), "observation")
    buffers, has_logp = [], _have_logp(episodes)
    for episode_id, episode in enumerate(episodes):
        infos = {}
        if episode.masks is not None:  # Minari has an info for the final observation too
            infos[MASK_KEY] = np.pad(episode.masks, ((0, 1), (0, 0)), constant_values=True)
        if has_logp:  # the info of the step that an action led to
            infos[RECORDED_LOG_PROBABILITY] = np.append(0.0, episode.logp)
        buffers.append(
            EpisodeBuffer(
                id=episode_id,
                observations=numeric_layout.join(episode.obs),
                actions=action_layout.join(episode.actions),
                rewards=episode.rewards.tolist(),
                terminations=episode.terminations.tolist(),
                truncations=episode.truncations.tolist(),
                infos=infos,
            )
        )

    partial_path = path.with_name(f".{path.name}{storage.PARTIAL_SUFFIX}").resolve()
    shutil.rmtree(partial_path, ignore_errors=True)
    try:
        with storage.writing(path):
            partial_path.mkdir()
            dataset = MinariStorage.new(
                partial_path / "data", numeric_layout.space, action_layout.space, env_spec, jpeg_encoding=False
            )
            dataset.update_episodes(buffers)
            dataset.update_metadata({"dataset_id": minari_id(path), "minari_version": minari.__version__})
            partial_path.rename(path)
    finally:
        shutil.rmtree(partial_path, ignore_errors=True)


def minari_id(path: Path) -> str:
    """The id of a dataset written to `path`. Under Minari's root folder that must be its relative path."""
    root = minari_root().resolve()
    if not path.resolve().is_relative_to(root):
        return path.name if _MINARI_ID.fullmatch(path.name) else re.sub(r"[^\w-]", "_", path.name) + "-v0"
    dataset_id = path.resolve().relative_to(root).as_posix()
    if not _MINARI_ID.fullmatch(dataset_id):
        raise InputError(f"{path} is among minari's datasets, so it needs a name like theirs, such as expert-v0.")
    return dataset_id


def _have_logp(episodes: Sequence[Trajectory]) -> bool:
    return all(np.isfinite(episode.logp).all() for episode in episodes)


def _csv_names(layout: Layout, prefix: str) -> list[str]:
    names = []
    for name, leaf in zip(_leaf_names(layout, prefix, "."), layout.zeros(1), strict=True):
        names += [f"{name}_{index}" for index in range(leaf.size)] if leaf.ndim > 1 else [name]
    return names


def _leaf_names(layout: Layout, prefix: str, separator: str) -> list[str]:
    return [separator.join(map(str, (prefix, *leaf.path))) for leaf in layout.leaves]
