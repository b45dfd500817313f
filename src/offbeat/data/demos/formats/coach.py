"""Coach's CSV files, in which each episode ends with a row that has only its labels and the final observation."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from offbeat.data.blocks import Block
from offbeat.data.demos.formats.source import DataSource

COLUMNS = {"action", "episode_id", "transition_number", "state_feature_0"}
_FEATURE_PREFIX = "state_feature_"


def open_coach(source: DataSource) -> DataSource:
    return replace(source, format="Coach CSV", blocks=_without_final_rows(source), has_row_per_step=True)


def _without_final_rows(source: DataSource) -> Iterator[Block]:
    """Each row gains the features of the one after it in its episode, as its next observation."""
    for block, following in itertools.pairwise(itertools.chain(source.blocks, [None])):
        assert block is not None
        columns = {name: np.array(cells, object) for name, cells in block.columns.items()}
        features = [name for name in columns if name.startswith(_FEATURE_PREFIX)]
        shifted = {
            name: np.append(columns[name][1:], np.array([following and following.columns[name][0]], object))
            for name in (*features, "episode_id")
        }
        is_last = shifted.pop("episode_id").astype(str) != columns["episode_id"].astype(str)
        columns |= {f"next_{name}": np.where(is_last, np.nan, cells) for name, cells in shifted.items()}

        is_step = ~(is_last & [_is_blank(cell) for cell in columns["action"]])
        if is_step.any():
            yield replace(
                block,
                columns={name: cells[is_step].tolist() for name, cells in columns.items()},
                row_numbers=list(itertools.compress(block.row_numbers, is_step)),
                decimal_marks={
                    **block.decimal_marks,
                    **{f"next_{name}": block.decimal_mark(name) for name in features},
                },
            )


def _is_blank(cell: Any) -> bool:
    return cell is None or cell != cell or not str(cell).strip()
