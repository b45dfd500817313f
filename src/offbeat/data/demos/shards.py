"""Joins the tables of files that are parts of one log, as when a logger starts a new file in mid-episode."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from offbeat.data.demos.file_table import FileTable
from offbeat.data.demos.outcomes import read_end_flags
from offbeat.data.large_arrays import concatenate

Cut = tuple[str, float]
"""Where an episode goes on in another file: its label, and its next step or, with no step column, the next file."""


def join_shards(tables: list[FileTable]) -> list[FileTable]:
    """One table for each set of files that episodes cross between. Other files keep their own episode labels."""
    if len(tables) < 2:
        return tables
    parents = list(range(len(tables)))

    def first_file(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    # Names need not sort in the order of writing, so either side of a cut may come first.
    unmatched_starts: dict[Cut, int] = {}
    unmatched_ends: dict[Cut, int] = {}
    for index, table in enumerate(tables):
        starts, ends = _cuts(table, index, tables[0])
        for cuts, own_side, other_side in (
            (starts, unmatched_starts, unmatched_ends),
            (ends, unmatched_ends, unmatched_starts),
        ):
            for cut in cuts:
                if cut in other_side and _have_same_columns(table, tables[other_side[cut]]):
                    earlier, later = sorted((first_file(index), first_file(other_side.pop(cut))))
                    parents[later] = earlier
                else:
                    own_side[cut] = index

    groups = defaultdict(list)
    for index, table in enumerate(tables):
        groups[first_file(index)].append(table)
    return [_join(group) if len(group) > 1 else group[0] for group in groups.values()]


def _cuts(table: FileTable, index: int, first_table: FileTable) -> tuple[list[Cut], list[Cut]]:
    """The cuts at which the table's episodes may have come from another file, and may go on in one."""
    if not (names := table.names_with_role("episode")):
        return [], []
    labels, codes, has_ended = table.labels[names[0]], table.columns[names[0]], read_end_flags(table).done
    step = table.column_with_role("step")
    if step is None:
        # Files that hold one episode each often give them all the same label.
        goes_on = not has_ended[-1] and [labels[codes[-1]]] != first_table.labels.get(names[0], [])[:1]
        return [(labels[codes[0]], index)], [(labels[codes[-1]], index + 1)] if goes_on else []

    first, last = np.full(len(labels), np.inf), np.full(len(labels), -np.inf)
    np.fmin.at(first, codes, step)
    np.fmax.at(last, codes, step)
    is_open = np.ones(len(labels), bool)
    is_open[codes[has_ended & (step == last[codes])]] = False
    return (
        [(labels[code], first[code]) for code in np.flatnonzero(first > 0)],
        [(labels[code], last[code] + 1) for code in np.flatnonzero(is_open)],
    )


def _have_same_columns(first: FileTable, second: FileTable) -> bool:
    shapes = [{name: column.shape[1:] for name, column in table.columns.items()} for table in (first, second)]
    return shapes[0] == shapes[1] and first.roles.metadata_roles == second.roles.metadata_roles


def _join(tables: list[FileTable]) -> FileTable:
    first = tables[0]
    columns, texts = {}, {}
    for name in first.columns:
        parts = [table.columns[name] for table in tables]
        if name in first.labels or name in first.words:
            texts[name], parts = _recode(parts, [(table.labels | table.words)[name] for table in tables])
        columns[name] = concatenate(parts)
    name = f"{first.source.name} and {len(tables) - 1:,} more {'file' if len(tables) == 2 else 'files'}"
    return replace(
        first,
        source=replace(first.source, name=name),
        columns=columns,
        labels={name: texts[name] for name in first.labels},
        words={name: texts[name] for name in first.words},
        origins=[block for table in tables for block in table.origins],
        is_bad=np.concatenate([table.is_bad for table in tables]),
        has_float_actions=any(table.has_float_actions for table in tables),
    )


def _recode(parts: list[np.ndarray], texts_by_part: list[list[str]]) -> tuple[list[str], list[np.ndarray]]:
    """Turn indices into each part's own texts into indices into one list. NaN, an empty cell, stays."""
    codes_by_text: dict[str, int] = {}
    recoded = []
    for part, texts in zip(parts, texts_by_part, strict=True):
        codes = np.array([codes_by_text.setdefault(text, len(codes_by_text)) for text in texts], part.dtype)
        is_given, result = part == part, part.copy()
        result[is_given] = codes[part[is_given].astype(np.int64)]
        recoded.append(result)
    return list(codes_by_text), recoded
