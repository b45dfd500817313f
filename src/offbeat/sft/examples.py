"""Reading the examples of supervised fine-tuning. A table's rows are decisions, or prompts with their completions."""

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
from offbeat.data.demos.formats.locating import locate_data
from offbeat.data.demos.formats.source import DataSource
from offbeat.data.demos.splitting import DatasetSplit, split_and_weight
from offbeat.data.demos.summary import describe_file
from offbeat.data.limits import check_dataset_size, explain_memory_errors
from offbeat.data.tables import read_blocks
from offbeat.errors import InputError
from offbeat.language import tables
from offbeat.language.decisions import DecisionSpec, SideInput, parse_label
from offbeat.language.messages import TEMPLATE_COLUMNS
from offbeat.language.models import LanguageModel
from offbeat.language.policy import encode_observation
from offbeat.language.prompts import check_prompt_ids
from offbeat.sft.completions import tokenise_completion_row
from offbeat.sft.config import ExampleConfig

MAX_ACTIONS = 10_000
DEFAULT_SIDE_INPUT = "facing"

Source = Path | list[Mapping[str, Any]]
"""A file, or a list of rows."""


@dataclass(frozen=True)
class Example:
    """A tokenised row."""

    input_ids: list[int]
    target: Any
    """An action, or a completion's token ids."""
    side_inputs: dict[str, Any]


@dataclass(frozen=True)
class SFTDataset:
    """A run's examples, with their split and weights."""

    examples: list[Example]
    decisions: DecisionSpec | None
    """None if the targets are completions."""
    partition: DatasetSplit
    summary: tuple[str, ...]
    """Lines that tell the user what was read."""

    def fingerprint(self) -> str:
        """A hash by which a resumed run notices that its data has changed."""
        rows = json.dumps([(example.input_ids, example.target, example.side_inputs) for example in self.examples])
        partition = self.partition.weights.tobytes() + self.partition.split.tobytes()
        return hashlib.sha256(rows.encode() + partition).hexdigest()


@dataclass(frozen=True)
class _ParsedTable:
    """One source's table, with the examples of its rows."""

    table: FileTable
    examples: dict[int, Example]
    """By row, for the rows that could be tokenised. The table may reject more of them later."""

    def valid_examples(self) -> dict[int, Example]:
        return {row: self.examples[row] for row in np.flatnonzero(~self.table.is_bad).tolist()}


def find_sources(data: Sequence[Any]) -> list[Source]:
    """The files that `data` names, then the lists of rows that it holds."""
    row_lists = [item for item in data if _is_row_list(item)]
    located = locate_data([item for item in data if not _is_row_list(item)])
    files = [item for item in located if isinstance(item, Path)]
    if len(files) < len(located) or not (files or row_lists):
        raise InputError("A language model clones from files, or from a list of rows that are each a mapping.")
    return [*files, *row_lists]


@explain_memory_errors
def read_dataset(
    sources: Sequence[Source], config: ExampleConfig, model: LanguageModel, decisions: DecisionSpec | None = None
) -> SFTDataset:
    """Read, tokenise and split the sources. `decisions` is fitted to them, unless an earlier policy has fixed it."""
    if decisions is not None:
        config = replace(config, side=tuple(side.name for side in decisions.sides))
    bad_rows = BadRows(config.drop_bad_rows)
    parsed_tables: list[_ParsedTable] = []
    for source in sources:
        parsed_tables.append(_parse_table(source, config, model, bad_rows))
        _check_same_columns(parsed_tables[0].table, parsed_tables[-1].table)
    file_tables = [parsed.table for parsed in parsed_tables]
    marks = [episodes.annotate_rows(table) for table in file_tables]

    if _has_completions(file_tables[0]):
        decisions = None
    elif examples := _valid_examples(parsed_tables):
        decisions = decisions or _fit_decisions(examples)
        for parsed in parsed_tables:
            _reject_unknown_labels(parsed, decisions)
    partition = split_and_weight(file_tables, marks, config, bad_rows)

    summary = [line for pair in zip(file_tables, marks, strict=True) for line in describe_file(*pair)]
    if decisions:
        summary.append(f"Actions: {decisions.actions!r:.300}.")
    return SFTDataset(_valid_examples(parsed_tables), decisions, partition, (*summary, partition.summary))


def _is_row_list(item: Any) -> bool:
    return isinstance(item, list) and bool(item) and isinstance(item[0], Mapping)


def _valid_examples(parsed_tables: Sequence[_ParsedTable]) -> list[Example]:
    return [example for parsed in parsed_tables for example in parsed.valid_examples().values()]


def _has_completions(table: FileTable) -> bool:
    """Whether the table's rows are prompts with completions, and not decisions."""
    return table.roles.obs[0] in ("prompt", "messages")


def _check_same_columns(first: FileTable, other: FileTable) -> None:
    """Tables of decisions need the same side inputs. Tables of completions may differ in whether they have tools."""

    def side_inputs(table: FileTable) -> list[str] | None:
        return None if _has_completions(table) else table.roles.obs[1:]

    if side_inputs(other) != side_inputs(first):
        raise InputError(f"{other.source.name} has other columns than {first.source.name}. Give like files.")


def _parse_table(source: Source, config: ExampleConfig, model: LanguageModel, bad_rows: BadRows) -> _ParsedTable:
    """Read one source, and tokenise its rows. A row that fails is rejected."""
    if isinstance(source, Path):
        check_dataset_size(source.stat().st_size, str(source))
        blocks = list(read_blocks(source, on_bad_row=bad_rows.add))
    else:
        blocks = list(tables.read_table(source, "the rows"))

    column_roles = _assign_roles(blocks, config)
    # The shared reader would take observations and actions for numbers, so it reads only the other columns.
    other_roles = replace(column_roles, obs=[], action=[])
    table = read_file_table(DataSource(blocks[0].file, "table", blocks), lambda _: other_roles, bad_rows)
    table = replace(table, roles=column_roles)

    examples, problems = {}, {}
    for row, cells in enumerate(_iterate_rows(blocks, [*column_roles.obs, *column_roles.action])):
        try:
            if _has_completions(table):
                examples[row] = _completion_example(model, cells, config)
            else:
                examples[row] = _decision_example(model, cells, table, config)
        except InputError as error:
            problems[row] = str(error)
    _reject_rows(table, problems)
    return _ParsedTable(table, examples)


def _iterate_rows(blocks: list[Block], names: list[str]) -> Iterator[dict[str, Any]]:
    """Each row's cells in these columns, with None for a column that its block lacks."""
    for block in blocks:
        columns = {name: block.columns.get(name, [None] * len(block)) for name in names}
        for row in range(len(block)):
            yield {name: tables.parse_cell(name, cells[row]) for name, cells in columns.items()}


def _assign_roles(blocks: list[Block], config: ExampleConfig) -> roles.Roles:
    """What each column is for. The first of `obs` is the model's input, and the rest are side or template inputs."""
    block = blocks[0]
    names = block.columns.keys()
    if len(config.action) > 1:
        raise InputError(f"--action names {len(config.action)} columns, but a language model picks a single action.")

    if names & {"target", "action", "ids"} or config.action:
        obs, action = _decision_columns(block, config)
    elif names & {"prompt", "messages"}:
        obs, action = _completion_columns(blocks)
    else:
        raise block.error_at(
            0,
            "a row needs `target` with `text` or `ids`, or `prompt` with `completion`, or `messages`, but the "
            f"columns are {list(map(block.original_name, names))!r:.300}.",
        )

    remaining = [name for name in names if name not in obs + action]
    notes = roles.roles_by_name(remaining)
    ignored = [name for name in remaining if name not in notes]
    return roles.Roles(obs, action, notes, ignored)


def _decision_columns(block: Block, config: ExampleConfig) -> tuple[list[str], list[str]]:
    """The observation's columns, and the action's."""
    side_inputs = config.side
    if side_inputs is None:
        side_inputs = (DEFAULT_SIDE_INPUT,) if DEFAULT_SIDE_INPUT in block.columns else ()
    obs = [tables.find_column(block, "ids", "text")]
    obs += [tables.find_column(block, canonical_name(name)) for name in side_inputs]

    action_names = [canonical_name(name) for name in config.action] or ["target", "action"]
    return obs, [tables.find_column(block, *action_names)]


def _completion_columns(blocks: list[Block]) -> tuple[list[str], list[str]]:
    """The prompt's columns, and the completion's. A conversation in `messages` holds its completion too."""
    names = blocks[0].columns.keys()
    template_columns = [name for name in TEMPLATE_COLUMNS if any(name in block.columns for block in blocks)]
    if "messages" in names and not names >= {"prompt", "completion"}:
        return ["messages", *template_columns], []
    return ["prompt", *template_columns], [tables.find_column(blocks[0], "completion")]


def _decision_example(model: LanguageModel, cells: dict[str, Any], table: FileTable, config: ExampleConfig) -> Example:
    target = parse_label(cells[table.roles.action[0]])
    is_index = isinstance(target, int) and 0 <= target < MAX_ACTIONS
    is_name = isinstance(target, str) and target != ""
    if not (is_index or is_name):
        raise InputError(f"the target is {target!r:.60}, but must be a name, or an index under {MAX_ACTIONS:,}.")

    side_columns = table.roles.obs[1:]
    if empty := [name for name in side_columns if cells[name] in (None, "")]:
        raise InputError(f"column {table.original_name(empty[0])!r} is empty.")
    input_ids = encode_observation(model, cells, config.max_prompt_tokens)
    return Example(input_ids, target, {name: parse_label(cells[name]) for name in side_columns})


def _completion_example(model: LanguageModel, cells: dict[str, Any], config: ExampleConfig) -> Example:
    prompt_ids, completion_ids = tokenise_completion_row(model, cells)
    if not completion_ids:
        raise InputError("the completion has no tokens.")
    check_prompt_ids(model, prompt_ids, len(completion_ids), config.max_prompt_tokens)
    return Example(prompt_ids, completion_ids, {})


def _fit_decisions(examples: list[Example]) -> DecisionSpec:
    """The actions and side inputs that the examples show. Integer targets give every action from 0 to the largest."""
    targets = {example.target for example in examples}
    are_indices = all(isinstance(target, int) for target in targets)
    actions = list(range(max(targets) + 1)) if are_indices else sorted(targets, key=str)
    sides = [
        SideInput.fit(name, [example.side_inputs[name] for example in examples]) for name in examples[0].side_inputs
    ]
    return DecisionSpec(actions, sides)


def _reject_unknown_labels(parsed: _ParsedTable, decisions: DecisionSpec) -> None:
    """Reject the rows whose target or side inputs the policy cannot represent."""
    problems = {}
    for row, example in parsed.valid_examples().items():
        try:
            decisions.encode_side_inputs(example.side_inputs)
        except InputError as error:
            problems[row] = str(error)
        if example.target not in decisions.actions:
            problems[row] = f"the target {example.target!r} is none of {decisions.actions!r:.200}."
    _reject_rows(parsed.table, problems)


def _reject_rows(table: FileTable, problems: Mapping[int, str]) -> None:
    has_problem = np.isin(np.arange(len(table.is_bad)), list(problems))
    table.reject(has_problem, lambda row: problems[row])
