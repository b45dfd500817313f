"""RLlib's offline data: batches from its `JsonWriter`, or the same columns with a row for each step."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from offbeat.data.blocks import Block
from offbeat.data.demos.formats.source import DataSource, ReadRequest
from offbeat.data.demos.heuristics import has_standard_role, suggested_probability, synonym_role
from offbeat.errors import InputError

ROW_COLUMNS = {"eps_id", "obs", "actions"}
_BATCH_TYPES = ("SampleBatch", "MultiAgentBatch")
_USED = re.compile(r"(obs|(new|next)_obs)([./].+)?|terminateds|truncateds|t")
_PACKED_PREFIX = "BCJNG"  # an LZ4 frame, in base64


def holds_batches(block: Block) -> bool:
    if "type" in block.columns and str(block.columns["type"][0]) in _BATCH_TYPES:
        return True
    return block.columns.keys() >= ROW_COLUMNS and isinstance(block.columns["eps_id"][0], list)


def open_batches(source: DataSource, request: ReadRequest) -> DataSource:
    """Each line has a list for each column. Episodes cross lines, and are joined by their `eps_id`."""
    source = open_rows(replace(source, blocks=_batches_as_rows(source, request)), request)
    return replace(source, format="RLlib batches", has_row_per_step=True)


def open_rows(source: DataSource, request: ReadRequest) -> DataSource:
    """Only `obs` is observed. Most other columns are the learner's bookkeeping."""
    blocks = iter(source.blocks)
    first_blocks = list(itertools.islice(blocks, 1))
    unread = [name for block in first_blocks for name in block.columns if not (_is_used(name) or request.names(name))]

    def used_columns(block: Block) -> Block:
        columns = {name: cells for name, cells in block.columns.items() if _is_used(name) or request.names(name)}
        for name, cells in columns.items():
            _refuse_if_packed(block, 0, name, cells[0])
        for agent_column in block.columns.keys() & {"agent_index", "agent_id"}:  # each agent has its own trajectory
            pairs = zip(columns["eps_id"], block.columns[agent_column], strict=True)
            columns["eps_id"] = [label if label is None else f"{label}/{agent}" for label, agent in pairs]
        if "t" in columns and "step" not in columns and not request.names("t"):
            columns["step"] = columns.pop("t")
        return replace(block, columns=columns, original_names={"step": "t", **block.original_names})

    rows = map(used_columns, itertools.chain(first_blocks, blocks))
    return replace(source, format="RLlib rows", blocks=rows, has_observation_array=True, unread=tuple(unread))


def _is_used(name: str) -> bool:
    """RLlib's `weights` are its replay buffer's, and no weights for a loss."""
    has_role = has_standard_role(name) or synonym_role(name) or suggested_probability(name)
    return bool(has_role or _USED.fullmatch(name)) and name != "weights"


def _batches_as_rows(source: DataSource, request: ReadRequest) -> Iterator[Block]:
    policies: set[str] = set()
    for block in source.blocks:
        for row in range(len(block)):
            batch = {name: cells[row] for name, cells in block.columns.items()}
            if isinstance(by_policy := batch.get("policy_batches"), dict):
                policies.update(by_policy)
                if len(policies) > 1:
                    problem = f"it has batches of the policies {sorted(policies)!r:.200}. Save each to its own file."
                    raise block.error_at(row, problem)
                batch = next(iter(by_policy.values()), {})
            if (columns := _step_columns(block, row, batch, request)) is not None:
                yield replace(block, columns=columns, row_numbers=[block.row_numbers[row]] * len(columns["actions"]))


def _step_columns(block: Block, row: int, batch: Any, request: ReadRequest) -> dict[str, list[Any]] | None:
    """A batch's lists, or None if it has no steps or is a bad row."""
    batch = batch if isinstance(batch, dict) else {}
    for name in ("obs", "new_obs", "actions"):
        _refuse_if_packed(block, row, name, batch.get(name))
    steps = len(batch["actions"]) if isinstance(batch.get("actions"), list) else -1
    columns = {name: cells for name, cells in batch.items() if isinstance(cells, list) and len(cells) == steps}
    required = {*ROW_COLUMNS, *(name for name, cells in batch.items() if cells is not None and _is_used(name))}
    if missing := sorted(required - columns.keys()):
        request.on_bad_row(block.error_at(row, f"{missing[0]!r} should be a list with an entry for each action."))
        return None
    return columns if steps else None


def _refuse_if_packed(block: Block, row: int, name: str, cell: Any) -> None:
    if isinstance(cell, str) and cell.startswith(_PACKED_PREFIX):
        raise InputError(
            f"{block.where(row)}: RLlib has compressed {name!r} into a pickle, which offbeat never opens. Write the "
            "data again with output_compress_columns=[]."
        )
