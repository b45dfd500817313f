"""Which episode, level and split each row of a sheet belongs to, and how good its episode was."""

from dataclasses import dataclass

import numpy as np

from offbeat.data.demos.evidence import FLAG_CODES
from offbeat.data.demos.file_table import FileTable

TRAIN, VALIDATION, UNUSED = range(3)
SPLITS = dict.fromkeys(("train", "training"), TRAIN) | dict.fromkeys(("test", "testing"), UNUSED)
SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev", "eval"), VALIDATION)


@dataclass(frozen=True)
class Marks:
    """An entry for each row."""

    episode: np.ndarray
    """Counted from 0. A sheet that marks no episodes is a single one."""
    split: np.ndarray
    weight: np.ndarray
    episode_return: np.ndarray
    """NaN where there are no rewards."""


def marks_of(sheet: FileTable) -> Marks:
    """Found before any row is dropped, since a bad row may be the one that ends an episode."""
    episode = _episodes(sheet)
    given = sheet.note("weight")
    weight = np.ones(len(sheet)) if given is None else given
    sheet.reject(weight < 0, lambda row: f"column 'weight' holds {weight[row]:g}, but no weight may be negative.")
    return Marks(episode, _split(sheet, episode), weight, _returns(sheet, episode)[episode])


def has_episodes(sheet: FileTable) -> bool:
    return any(sheet.notes(role) for role in ("episode", "start", "end", "step"))


def levels_of(sheet: FileTable, numbering: dict[str, int]) -> np.ndarray:
    """`numbering` is shared by all files, in which the same name means the same level."""
    names = next((sheet.labels[name] for name in sheet.notes("level")), [""])
    numbers = np.array([numbering.setdefault(name, len(numbering)) for name in names], np.int32)
    own = sheet.note("level")
    return numbers[np.zeros(len(sheet), np.int32) if own is None else own]


def reject_odd_flags(sheet: FileTable) -> None:
    for name in (*sheet.notes("start"), *sheet.notes("end")):
        _reject_odd_flags(sheet, name)


def _reject_odd_flags(sheet: FileTable, name: str) -> None:
    flags = sheet.columns[name]
    sheet.reject(
        ~np.isin(flags, FLAG_CODES),
        lambda row: (
            f"column {sheet.spelled(name)!r} holds {flags[row]:g}, but as a mark of episodes it should be 0 or 1. "
            "If it is a measurement, pick it with --obs."
        ),
    )


def evenly_rising(sheet: FileTable, episode: np.ndarray) -> list[str]:
    """Observed columns that rise by about the same amount in every row, as a clock does."""
    is_inside, found = np.diff(episode[:10_001]) == 0, []
    for name in sheet.roles.obs if is_inside.sum() >= 20 else ():
        if sheet.columns[name].ndim == 1:
            rises = np.diff(sheet.columns[name][:10_001].astype(np.float64))[is_inside]
            if np.mean(rises > 0) > 0.9:
                low, high = np.quantile(rises, [0.05, 0.95])
                if 0 < low <= high < 1.5 * low:
                    found.append(sheet.spelled(name))
    return found


def _episodes(sheet: FileTable) -> np.ndarray:
    label, level, split, step = (sheet.note(role) for role in ("episode", "level", "split", "step"))
    if label is not None:
        keys = label.astype(np.int64)
        if level is not None and _restarts_with_levels(label, level):
            keys = keys * (level.max() + 1) + level
        uses = _earlier_uses(sheet, keys)
        return np.unique(keys * (uses.max() + 1) + uses, return_inverse=True)[1]
    starts = _flagged(sheet, "start")
    starts[1:] |= _flagged(sheet, "end")[:-1]
    if step is not None:
        starts[1:] |= step[1:] <= step[:-1]
    # Without any mark of an episode, a change of split cannot be in the middle of one.
    for part in (level, None if has_episodes(sheet) else split):
        if part is not None:
            starts[1:] |= part[1:] != part[:-1]
    starts[0] = False
    return starts.cumsum()


def _restarts_with_levels(label: np.ndarray, level: np.ndarray) -> bool:
    """Whether each level counts its episodes anew. If not, an episode that changes level is still one."""
    first_level = level[np.unique(label, return_index=True)[1]]
    both_change = np.flatnonzero((np.diff(label) != 0) & (np.diff(level) != 0)) + 1
    return bool((level[both_change] != first_level[label[both_change]]).any())


def _earlier_uses(sheet: FileTable, keys: np.ndarray) -> np.ndarray:
    """How many episodes had each row's label before, as when logs are joined. It is 0 for shuffled rows too."""
    order = keys.argsort(kind="stable")
    is_new_key = np.diff(keys[order], prepend=-1) != 0
    firsts, key = np.flatnonzero(is_new_key), is_new_key.cumsum() - 1
    if (step := sheet.note("step")) is not None:
        steps = np.nan_to_num(step[order].astype(np.float64))
        lowest = np.minimum.reduceat(steps, firsts)[key]
        starts = (steps == lowest) & (steps[firsts][key] == lowest) & (np.diff(steps, prepend=0) < 0)
    else:
        ends = _flagged(sheet, "end")[order]
        starts = np.roll(ends, 1) & ~ends & (np.add.reduceat(ends, firsts, dtype=np.int64) > 1)[key]
    counts = (starts & ~is_new_key).cumsum()
    uses = np.empty_like(counts)
    uses[order] = counts - counts[firsts][key]
    return uses


def _flagged(sheet: FileTable, role: str) -> np.ndarray:
    return np.any([np.zeros(len(sheet), bool), *(sheet.columns[name] > 0 for name in sheet.notes(role))], axis=0)


def _split(sheet: FileTable, episode: np.ndarray) -> np.ndarray:
    codes = sheet.note("split")
    if codes is None:
        return np.full(len(sheet), TRAIN, np.int8)
    names = sheet.labels[sheet.notes("split")[0]]
    split = np.array([SPLITS.get(name, -1) for name in names], np.int8)[codes]
    sheet.reject(split < 0, lambda row: f"column 'split' holds {names[codes[row]]!r}, not train, validation or test.")
    sound = np.flatnonzero(~sheet.is_bad)
    first_rows = np.zeros(episode.max() + 1, np.int64)
    first_rows[episode[sound[::-1]]] = sound[::-1]

    def problem(row: int) -> str:
        first, label = first_rows[episode[row]], sheet.notes("episode")
        which = f"episode {sheet.labels[label[0]][sheet.columns[label[0]][row]]!r}" if label else "its episode"
        return (
            f"column 'split' holds {names[codes[row]]!r}, but {which} began in {names[codes[first]]!r} "
            f"({sheet.where(first)}). An episode in two splits would make validation too easy."
        )

    sheet.reject(split != split[first_rows[episode]], problem)
    return split


def _returns(sheet: FileTable, episode: np.ndarray) -> np.ndarray:
    reward = sheet.note("reward")
    if reward is None:
        return np.full(episode.max() + 1, np.nan)
    returns, lengths = np.bincount(episode, np.where(np.isfinite(reward), reward, 0)), np.bincount(episode)
    if sheet.notes("end") and not _flagged(sheet, "end")[-1]:
        # The recording stopped in mid-episode. Where rewards are costs, that piece would otherwise look best.
        returns[episode[-1]] *= max(1, np.median(lengths) / lengths[episode[-1]])
    return returns
