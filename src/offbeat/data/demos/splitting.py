"""What rows of any kind share: which split each is in, and how much it counts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from offbeat.data.demos import episodes, weighting
from offbeat.data.demos.config import DatasetConfig, DemoConfig
from offbeat.data.demos.episodes import TRAIN, UNUSED, VALIDATION
from offbeat.data.demos.file_table import BadRows, FileTable
from offbeat.errors import InputError, notify
from offbeat.seeds import Stream, generator


@dataclass(frozen=True)
class DatasetSplit:
    """Of the sound rows of all the sheets."""

    weights: np.ndarray
    split: np.ndarray
    episode: np.ndarray
    counts: dict[str, int]
    summary: str


def sound_rows(sheets: Sequence[FileTable], parts: Sequence[np.ndarray]) -> np.ndarray:
    """An array for each sheet, joined, less the bad rows."""
    kept = [part[~sheet.is_bad] if sheet.is_bad.any() else part for sheet, part in zip(sheets, parts, strict=True)]
    return kept[0] if len(kept) == 1 else np.concatenate(kept)


def split_and_weight(
    sheets: list[FileTable], marks: list[episodes.Marks], config: DatasetConfig, faults: BadRows
) -> DatasetSplit:
    """Once every bad row has been rejected."""
    sound, numbering = partial(sound_rows, sheets), dict[str, int]()
    level = sound([episodes.levels_of(sheet, numbering) for sheet in sheets])
    firsts = np.cumsum([0, *(own.episode.max() + 1 for own in marks[:-1])])
    joined = episodes.Marks(
        sound([own.episode + first for own, first in zip(marks, firsts, strict=True)]),
        *(sound([getattr(own, name) for own in marks]) for name in ("split", "weight", "episode_return")),
    )
    if not (joined.split == TRAIN).any():
        raise InputError(f"No row is left to train on. {faults.first or 'Mark some as `train` in the split column.'}")
    if config.weights == "return":
        _require_returns(sheets, can_name_reward=isinstance(config, DemoConfig))
    split, how = _split(joined, level, config, sound([np.full(len(own), episodes.has_episodes(own)) for own in sheets]))
    counts = {"rows": len(split), "episodes": len(np.unique(joined.episode))}
    counts |= {f"{name}_rows": int((split == code).sum()) for code, name in enumerate(("train", "validation", "test"))}
    if faults.dropped:
        notify(f"Dropped {faults.dropped:,} bad row{'s' * (faults.dropped > 1)}. The first: {faults.first}")
    summary = (
        f"{counts['train_rows']:,} rows to train on and {counts['validation_rows']:,} to validate on ({how}). "
        f"Weights: {config.weights}."
    )
    weights = _weights(replace(joined, split=split), level, config)
    return DatasetSplit(weights, split, joined.episode, counts | {"dropped_rows": faults.dropped}, summary)


def _require_returns(sheets: list[FileTable], *, can_name_reward: bool) -> None:
    for sheet in sheets:
        if not sheet.notes("reward") or not (episodes.has_episodes(sheet) or len(sheets) > 1):
            lacking = "an `episode` column or end flags" if sheet.notes("reward") else "a `reward` column"
            hint = " --reward-column names another." if can_name_reward and not sheet.notes("reward") else ""
            raise InputError(
                f"--weights return compares episodes' returns, but {sheet.source.name} lacks {lacking}.{hint}"
            )


def _split(
    marks: episodes.Marks, level: np.ndarray, config: DatasetConfig, is_marked: np.ndarray
) -> tuple[np.ndarray, str]:
    """`is_marked` flags the rows whose files mark their episodes."""
    if (marks.split == VALIDATION).any():
        return marks.split, "as given"
    split, rows = marks.split.copy(), np.flatnonzero(marks.split == TRAIN)
    weights, rng = _weights(marks, level, config)[rows], generator(config.seed, Stream.SPLIT)
    blocks, is_marked = weighting.blocks(len(rows)), is_marked[rows]
    choices = [("contiguous blocks", blocks, np.zeros_like(blocks))]
    if is_marked.any():
        how = "whole episodes" + ", and blocks where there are none" * (not is_marked.all())
        choices.insert(0, (how, np.where(is_marked, marks.episode[rows], -1 - blocks), level[rows]))
    for how, groups, levels in choices if config.validation else ():
        if (chosen := weighting.held_out(groups, levels, weights, config.validation, rng)) is not None:
            split[rows[chosen]] = VALIDATION
            return split, how
    return split, "none held out"


def _weights(marks: episodes.Marks, level: np.ndarray, config: DatasetConfig) -> np.ndarray:
    weights, is_train = np.ones(len(level)), marks.split == TRAIN
    if config.weights == "given":
        weights = marks.weight
    elif config.weights == "balanced":
        for rows in filter(np.any, (is_train, marks.split == VALIDATION)):
            weights[rows] = weighting.balanced(marks.episode[rows], level[rows])
    elif config.weights == "return":
        rows = marks.split != UNUSED
        weights[rows] = weighting.by_return(marks.episode[rows], level[rows], marks.episode_return[rows])
        weights /= weights[is_train].mean()
    weights = weights.astype(np.float32)
    for name, code in (("training", TRAIN), ("validation", VALIDATION)):
        if (marks.split == code).any() and not weights[marks.split == code].any():
            raise InputError(f"Every {name} row has the weight 0. Mend the weight column, or use --weights uniform.")
    return weights
