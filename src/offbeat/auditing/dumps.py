"""Files, folders and arrays, read into paired log-probabilities."""

import bisect
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from offbeat.auditing import fields
from offbeat.auditing.arrays import rows_of
from offbeat.auditing.padding import find_padding, without_padding
from offbeat.auditing.parts import Part, parts_of
from offbeat.auditing.token_columns import holds_token_columns
from offbeat.data.blocks import Block, canonical_name
from offbeat.data.folders import abbreviate_names, distinct_files
from offbeat.data.tables import EmptyTable, is_hidden, is_table, read_blocks
from offbeat.errors import InputError, memory_explained, notify
from offbeat.mismatch.fingerprints import ROUNDING_ABOVE_ZERO
from offbeat.mismatch.paired import PairedLogprobs
from offbeat.redaction import redacted
from offbeat.runs.folder import RunFolder

_BYTES_ALIKE_BY_CHANCE = 100  # an empty file, or a few tokens, may equal another and be no copy

within_memory = memory_explained(InputError, "The log-probabilities do not fit in memory. Audit part of them.")


@dataclass(frozen=True)
class Dump:
    name: str
    paired: PairedLogprobs
    firsts: list[int]
    """The number of each part's first sequence."""
    origins: list[Block]
    """Each part's places and text, a row for each sequence."""

    def origin(self, sequence: int) -> tuple[str, str]:
        """Where a sequence came from, and how its text begins."""
        part = bisect.bisect_right(self.firsts, sequence) - 1
        block, row = self.origins[part], sequence - self.firsts[part]
        return block.where(row), block.columns["text"][row] if block.columns else ""


@within_memory
def read_dump(name: str | os.PathLike) -> Dump:
    if "://" in (given := os.fspath(name)):
        raise InputError(f"{redacted(given)} is a URL, not a file. Download it or, for a running server, use --server.")
    path = Path(name).expanduser()
    if RunFolder(path).checkpoint.is_file() and not RunFolder(path).logprobs.is_dir():
        raise InputError(f"{path} has no mismatch to audit. Only `tune`, and `train` with --lag, have one.")
    if RunFolder(path).config.is_file() and RunFolder(path).logprobs.is_dir():
        return _joined(str(path), _parts_of_folder(RunFolder(path).logprobs))
    return _joined(str(path), _parts_of_folder(path) if path.is_dir() else _parts_of_file(path))


def dump_from_arrays(arrays: Mapping[str, Any]) -> Dump:
    """`arrays` has a dump's field names, and for each a padded array or a list of rows."""
    named = {canonical_name(name): value for name, value in arrays.items() if value is not None}
    per_token = {*fields.SAMPLER, *fields.TRAINER, *fields.MASKS}
    columns = {name: rows_of(name, value) if name in per_token else None for name, value in named.items()}
    sizes = {name: len(rows) for name, rows in columns.items() if rows is not None}
    if len(set(sizes.values())) > 1:
        raise InputError(f"The arrays hold unequal numbers of sequences: {sizes}.")
    count = max(sizes.values(), default=1)
    if not count:
        raise InputError("The arrays are empty.")
    columns = {name: rows for name, rows in columns.items() if rows is not None or name not in fields.KNOWN}
    if count == 1 and holds_token_columns(table := _with_token_columns(columns, named)):
        return _joined("the arrays", parts_of([table], np.nan))
    if (step := next((name for name in fields.STEP if name in named), None)) is not None:
        steps = np.concatenate(list(rows_of(step, named[step])))
        if len(steps) not in (1, count):
            raise InputError(f"{step} has {len(steps)} entries, but there are {count} sequences.")
        columns[step] = np.broadcast_to(steps, count)
    return _joined("the arrays", parts_of([Block("the arrays", "row", range(count), columns)], np.nan))


def _with_token_columns(columns: Mapping[str, Any], arrays: Mapping[str, Any]) -> Block:
    """One row, which also has those of the `arrays` that would sort its tokens into sequences and steps."""
    layout = {}
    for name in arrays.keys() & {*fields.SEQUENCE, *fields.POSITION, *fields.STEP}:
        layout[name] = [arrays[name].tolist() if hasattr(arrays[name], "tolist") else arrays[name]]
    return Block("the arrays", "row", [0], {**columns, **layout})


def list_files(folder: Path) -> list[Path]:
    """At any depth, but for hidden ones. A link to a folder is listed, and not followed."""
    entries = (entry for entry in sorted(folder.rglob("*")) if entry.is_symlink() or not entry.is_dir())
    return [entry for entry in entries if not any(is_hidden(Path(name)) for name in entry.relative_to(folder).parts)]


def _parts_of_file(path: Path) -> Iterator[Part]:
    # prime-rl keeps the step in the folder's name.
    step = re.fullmatch(r"(?:global_)?step_(\d+)", path.resolve().parent.name)
    return parts_of(read_blocks(path, fields.KNOWN.__contains__), int(step[1]) if step else np.nan)


def _parts_of_folder(folder: Path) -> Iterator[Part]:
    files = list_files(folder)
    tables = {file for file in files if is_table(file)}
    skipped = [file for file in files if file not in tables and file.suffix.lower() != ".html"]  # an audit's own page
    has_logprobs = False
    tiny = {file for file in tables if file.stat().st_size < _BYTES_ALIKE_BY_CHANCE}
    for file in sorted([*tiny, *distinct_files(sorted(tables - tiny))]):
        parts = _parts_of_file(file)
        try:
            yield from itertools.islice(parts, 1)
            has_logprobs = True
        except EmptyTable:  # a worker that has yet to write
            continue
        except fields.NoLogProbs:
            skipped.append(file)
        yield from parts
    names = abbreviate_names([str(file.relative_to(folder)) for file in sorted(skipped)])
    if not has_logprobs:
        others = f" It has {names}; audit one by its name to hear what it lacks." if skipped else ""
        raise InputError(f"{folder} holds no file with paired log-probabilities. offbeat.Recorder saves them.{others}")
    if skipped:
        notify(f"Skipped {len(skipped)} of {folder}'s files, which are no tables of log-probabilities: {names}.")


def _joined(name: str, all_parts: Iterable[Part]) -> Dump:
    parts = [part for part in all_parts if len(part.lengths)]
    if not parts:
        raise InputError(f"There are no tokens in {name}: every sequence is empty or masked.")
    origins, steps = [part.origin for part in parts], np.concatenate([part.steps for part in parts])
    firsts = [0, *itertools.accumulate(len(part.lengths) for part in parts[:-1])]
    paired = PairedLogprobs(
        np.concatenate([part.logp_train for part in parts]),
        np.concatenate([part.logp_sampler for part in parts]),
        np.concatenate([part.lengths for part in parts]),
        None if np.isnan(steps).all() else steps,
        any(part.is_control for part in parts),
    )
    may_be_padded = not paired.is_control and not any(part.has_mask for part in parts)
    if may_be_padded and (is_padding := find_padding(paired, name)) is not None:
        return _joined(name, without_padding(parts, is_padding))
    dump = Dump(name, paired, firsts, origins)
    _check_logs(dump, "trainer", paired.logp_train)
    _check_logs(dump, "sampler", paired.logp_sampler)
    return dump


def _check_logs(dump: Dump, side: str, values: np.ndarray) -> None:
    """Tell a wrong unit, which is bad input, from filler, which is a finding and repeats one value."""
    if dump.paired.is_control or not np.fmax.reduce(values) > ROUNDING_ABOVE_ZERO:
        return
    paired = dump.paired
    never_negative = ~(np.fmin.reduceat(values, paired.starts) < 0)
    # Sequence by sequence, since a dump may join the output of workers that differ.
    positive = np.where(np.repeat(never_negative, paired.lengths) & (values > 0) & (values < np.inf), values, np.nan)
    low, high = (extreme.reduceat(positive, paired.starts) for extreme in (np.fmin, np.fmax))
    is_wrong = (high > ROUNDING_ABOVE_ZERO) & (low < high)
    if never_negative.all() and not np.fmin.reduce(low) == np.fmax.reduce(high) >= 1:
        is_wrong = high > 0
    if not is_wrong.any():
        return
    first = int(is_wrong.argmax())
    is_probability = high[is_wrong].max() <= 1.001
    kind, fix = ("probabilities", "Take their logs") if is_probability else ("losses", "Negate them")
    raise InputError(
        f"{dump.origin(first)[0]}: the {side}'s values, such as {high[first]:g}, are never negative, so they look "
        f"like {kind} rather than log-probabilities. {fix}."
    )
