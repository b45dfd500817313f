"""Rows for a language model to imitate: decisions, or prompts with their completions."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from offbeat.data.blocks import Block, canonical_name
from offbeat.data.demos import episodes, roles
from offbeat.data.demos.file_table import BadRows, FileTable, read_file_table
from offbeat.data.demos.formats import DataSource, locate_data
from offbeat.data.demos.limit import check_size, within_memory
from offbeat.data.demos.reading import describe_file
from offbeat.data.demos.splitting import DatasetSplit, split_and_weight
from offbeat.data.tables import read_blocks
from offbeat.errors import InputError
from offbeat.language import records
from offbeat.language.decisions import Decisions, Side, label_of
from offbeat.language.messages import TEMPLATE_COLUMNS
from offbeat.language.models import LanguageModel
from offbeat.language.policy import observed_ids
from offbeat.sft.completions import completion_ids
from offbeat.sft.config import ExampleConfig

MOST_ACTIONS = 10_000


@dataclass(frozen=True)
class Example:
    ids: list[int]
    target: Any
    """An action, or a completion's ids."""
    sides: dict[str, Any]


@dataclass(frozen=True)
class Examples:
    rows: list[Example]
    decisions: Decisions | None
    """None for completions."""
    parts: DatasetSplit
    summary: tuple[str, ...]

    def fingerprint(self) -> str:
        rows = json.dumps([(own.ids, own.target, own.sides) for own in self.rows]).encode()
        return hashlib.sha256(rows + self.parts.weights.tobytes() + self.parts.split.tobytes()).hexdigest()


def found_in(data: Sequence[Any]) -> list[Any]:
    """Files, and lists of rows."""
    is_rows = [isinstance(own, list) and bool(own) and isinstance(own[0], Mapping) for own in data]
    files = locate_data([own for own, flag in zip(data, is_rows, strict=True) if not flag])
    if not all(isinstance(own, Path) for own in files) or not (files or any(is_rows)):
        raise InputError("A language model clones from files, or from a list of rows that are each a mapping.")
    return files + [own for own, flag in zip(data, is_rows, strict=True) if flag]


@within_memory
def read_examples(
    found: Sequence[Any], config: ExampleConfig, model: LanguageModel, decisions: Decisions | None = None
) -> Examples:
    """`decisions` are those of a policy that will go on learning."""
    faults, sheets, by_sheet = BadRows(config.drop_bad_rows), list[FileTable](), []
    side = config.side if decisions is None else tuple(own.name for own in decisions.sides)
    for own in found:
        sheet, rows = _read(own, replace(config, side=side), model, faults)
        if sheets and _side_inputs(sheet) != _side_inputs(sheets[0]):
            raise InputError(f"{sheet.source.name} has other columns than {sheets[0].source.name}. Give like files.")
        sheets.append(sheet)
        by_sheet.append(rows)
    marks = [episodes.marks_of(sheet) for sheet in sheets]

    def sound() -> list[Example]:
        return [
            rows[row] for sheet, rows in zip(sheets, by_sheet, strict=True) for row in np.flatnonzero(~sheet.is_bad)
        ]

    if _completes(sheets[0]):
        decisions = None
    elif sound():
        decisions = decisions or _decisions(sound())
        for sheet, rows in zip(sheets, by_sheet, strict=True):
            _reject_strangers(sheet, rows, decisions)
    parts = split_and_weight(sheets, marks, config, faults)
    summary = [line for pair in zip(sheets, marks, strict=True) for line in describe_file(*pair)]
    actions = [f"Actions: {decisions.actions!r:.300}."] if decisions else []
    return Examples(sound(), decisions, parts, (*summary, *actions, parts.summary))


def _completes(sheet: FileTable) -> bool:
    return sheet.roles.obs[0] in ("prompt", "messages")


def _side_inputs(sheet: FileTable) -> list[str] | None:
    """None for completions, whose files may differ in whether they have tools."""
    return None if _completes(sheet) else sheet.roles.obs[1:]


def _read(found: Any, config: ExampleConfig, model: LanguageModel, faults: BadRows) -> tuple[FileTable, list[Any]]:
    is_file = isinstance(found, Path)
    if is_file:
        check_size(found.stat().st_size, str(found))
    blocks = list(read_blocks(found, on_bad_row=faults.add) if is_file else records.blocks_of(found, "the rows"))
    own = _roles(blocks, config)
    source = DataSource(blocks[0].file, "table", blocks)
    sheet = replace(read_file_table(source, lambda _: replace(own, obs=[], action=[]), faults), roles=own)
    rows: list[Any] = []
    for cells in _cells(blocks, [*own.obs, *own.action]):
        try:
            rows.append(
                _completion(model, cells, config) if _completes(sheet) else _decision(model, cells, sheet, config)
            )
        except InputError as error:
            rows.append(error)
    sheet.reject(np.array([isinstance(row, InputError) for row in rows]), lambda row: str(rows[row]))
    return sheet, rows


def _cells(blocks: list[Block], names: list[str]) -> Iterator[dict[str, Any]]:
    for block in blocks:
        columns = {name: block.columns.get(name, [None] * len(block)) for name in names}
        yield from (
            {name: records.cell_of(name, own[row]) for name, own in columns.items()} for row in range(len(block))
        )


def _roles(blocks: list[Block], config: ExampleConfig) -> roles.Roles:
    """The first of `obs` is what the model reads, and the rest are side inputs or are for the chat template."""
    block = blocks[0]
    if len(config.action) > 1:
        raise InputError(f"--action names {len(config.action)} columns, but a language model picks a single action.")
    if block.columns.keys() & {"target", "action", "ids"} or config.action:
        sides = ["facing"] * ("facing" in block.columns) if config.side is None else config.side
        obs = [
            records.column_of(block, "ids", "text"),
            *(records.column_of(block, canonical_name(own)) for own in sides),
        ]
        action = [
            records.column_of(block, *(map(canonical_name, config.action) if config.action else ("target", "action")))
        ]
    elif block.columns.keys() & {"prompt", "messages"}:
        is_conversation = "messages" in block.columns and not block.columns.keys() >= {"prompt", "completion"}
        obs, action = (["messages"], []) if is_conversation else (["prompt"], [records.column_of(block, "completion")])
        obs += [name for name in TEMPLATE_COLUMNS if any(name in other.columns for other in blocks)]
    else:
        raise block.refuse(
            0,
            "a row needs `target` with `text` or `ids`, or `prompt` with `completion`, or `messages`, but the "
            f"columns are {list(map(block.spelled, block.columns))!r:.300}.",
        )
    notes = roles.notes_of([name for name in block.columns if name not in obs + action])
    return roles.Roles(obs, action, notes, [name for name in block.columns if name not in (*obs, *action, *notes)])


def _decision(model: LanguageModel, cells: dict[str, Any], sheet: FileTable, config: ExampleConfig) -> Example:
    target, sides = label_of(cells[sheet.roles.action[0]]), sheet.roles.obs[1:]
    is_index = isinstance(target, int) and 0 <= target < MOST_ACTIONS
    if not (is_index or (isinstance(target, str) and target)):
        raise InputError(f"the target is {target!r:.60}, but must be a name, or an index under {MOST_ACTIONS:,}.")
    if empty := [name for name in sides if cells[name] in (None, "")]:
        raise InputError(f"column {sheet.spelled(empty[0])!r} is empty.")
    ids = observed_ids(model, cells, config.max_prompt_tokens)
    return Example(ids, target, {name: label_of(cells[name]) for name in sides})


def _completion(model: LanguageModel, cells: dict[str, Any], config: ExampleConfig) -> Example:
    prompt, target = completion_ids(model, cells)
    if not target:
        raise InputError("the completion has no tokens.")
    return Example(records.fitting(model, prompt, len(target), config.max_prompt_tokens), target, {})


def _decisions(rows: list[Example]) -> Decisions:
    targets = {row.target for row in rows}
    are_indices = all(isinstance(own, int) for own in targets)
    sides = [Side.fitted(name, [row.sides[name] for row in rows]) for name in rows[0].sides]
    return Decisions(list(range(max(targets) + 1)) if are_indices else sorted(targets, key=str), sides)


def _reject_strangers(sheet: FileTable, rows: list[Any], decisions: Decisions) -> None:
    problems = {}
    for index in np.flatnonzero(~sheet.is_bad).tolist():
        try:
            decisions.features(rows[index].sides)
        except InputError as error:
            problems[index] = str(error)
        if rows[index].target not in decisions.actions:
            problems[index] = f"the target {rows[index].target!r} is none of {decisions.actions!r:.200}."
    sheet.reject(np.isin(np.arange(len(rows)), list(problems)), problems.__getitem__)
