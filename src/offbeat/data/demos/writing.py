"""Episodes, written as flat NPZ arrays, as CSV or as a Minari dataset."""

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
from offbeat.data.demos.formats import minari_root
from offbeat.data.limits import MOST_COLUMNS
from offbeat.envs.layout import Layout, Leaves, make_layout
from offbeat.envs.spaces import without_text
from offbeat.envs.stepping import MASK_KEY
from offbeat.errors import InputError, import_extra

Format = Literal["npz", "csv", "minari"]


@dataclass(frozen=True)
class Trajectory:
    """T actions, as the environment took them, and the T + 1 observations around them."""

    obs: Leaves
    actions: Leaves
    rewards: np.ndarray
    terminated: bool
    truncated: bool
    masks: np.ndarray | None = None
    """(T, options), where the policy obeyed masks that are no part of the observation."""

    def flags(self) -> tuple[np.ndarray, np.ndarray]:
        is_last = np.arange(len(self.rewards)) == len(self.rewards) - 1
        return is_last & self.terminated, is_last & self.truncated


def write_demonstrations(
    path: Path, form: Format, played: Sequence[Trajectory], obs: Layout, action: Layout, env: EnvSpec | None
) -> None:
    if form == "minari":
        _write_minari(path, played, obs, action, env)
        return
    with storage.replacing(path) as scratch, storage.writing(path):
        (_write_npz if form == "npz" else _write_csv)(scratch, played, obs, action)


def _write_npz(path: Path, played: Sequence[Trajectory], obs: Layout, action: Layout) -> None:
    arrays: dict[str, Any] = {}
    for index, name in enumerate(_names(obs, "observations", "/")):
        arrays[name] = np.concatenate([own.obs[index][:-1] for own in played])
    for index, name in enumerate(_names(action, "actions", "/")):
        arrays[name] = np.concatenate([own.actions[index] for own in played])
    if played[0].masks is not None:
        arrays[MASK_KEY] = np.concatenate([own.masks for own in played if own.masks is not None])
    arrays["rewards"] = np.concatenate([own.rewards for own in played])
    terminals, timeouts = np.concatenate([own.flags() for own in played], axis=1)
    with path.open("wb") as file:
        # d3rlpy refuses a row that has both flags.
        np.savez_compressed(file, **arrays, terminals=terminals, timeouts=timeouts & ~terminals)


def _write_csv(path: Path, played: Sequence[Trajectory], obs: Layout, action: Layout) -> None:
    # A space's keys always follow a prefix, so that no spreadsheet takes one for a formula.
    header = ["episode", "step"]
    for layout, prefix in ((obs, "obs"), (action, "action")):
        for name, leaf in zip(_names(layout, prefix, "."), layout.zeros(1), strict=True):
            header += [f"{name}_{index}" for index in range(leaf.size)] if leaf.ndim > 1 else [name]
    header += [f"{MASK_KEY}_{index}" for index in range(0 if played[0].masks is None else action.options)]
    if len(header) + 3 > MOST_COLUMNS:
        raise InputError(f"A CSV may have {MOST_COLUMNS:,} columns, and this would have more. Record to an .npz file.")
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*header, "reward", "terminated", "truncated"])
        for number, own in enumerate(played):
            steps = len(own.rewards)
            arrays = [np.full(steps, number), np.arange(steps), *(leaf[:-1] for leaf in own.obs), *own.actions]
            arrays += [] if own.masks is None else [own.masks.astype(int)]
            arrays += [own.rewards, *(flags.astype(int) for flags in own.flags())]
            writer.writerows(np.hstack([array.reshape(steps, -1).astype(str) for array in arrays]).tolist())


def _write_minari(path: Path, played: Sequence[Trajectory], obs: Layout, action: Layout, env: EnvSpec | None) -> None:
    minari = import_extra("minari", "data")
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    numeric = make_layout(without_text(obs.space), "observation")
    buffers = [
        EpisodeBuffer(
            id=number,
            observations=numeric.join(own.obs),
            actions=action.join(own.actions),
            rewards=own.rewards.tolist(),
            terminations=own.flags()[0].tolist(),
            truncations=own.flags()[1].tolist(),
            # minari has an info for the last observation too.
            infos={} if own.masks is None else {MASK_KEY: np.pad(own.masks, ((0, 1), (0, 0)), constant_values=True)},
        )
        for number, own in enumerate(played)
    ]
    scratch = path.with_name(f".{path.name}{storage.PARTIAL_SUFFIX}").resolve()
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        with storage.writing(path):
            scratch.mkdir()
            data = MinariStorage.new(scratch / "data", numeric.space, action.space, env, jpeg_encoding=False)
            data.update_episodes(buffers)
            data.update_metadata({"dataset_id": minari_id(path), "minari_version": minari.__version__})
            scratch.rename(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def minari_id(path: Path) -> str:
    """minari finds a dataset by its id, which is its path under the folder of datasets."""
    root, form = minari_root().resolve(), r"[\w/-]+-v\d+"
    if not path.resolve().is_relative_to(root):
        return path.name if re.fullmatch(form, path.name) else re.sub(r"[^\w-]", "_", path.name) + "-v0"
    if not re.fullmatch(form, name := path.resolve().relative_to(root).as_posix()):
        raise InputError(f"{path} is among minari's datasets, so it needs a name like theirs, such as expert-v0.")
    return name


def _names(layout: Layout, prefix: str, separator: str) -> list[str]:
    return [separator.join(map(str, (prefix, *leaf.path))) for leaf in layout.leaves]
