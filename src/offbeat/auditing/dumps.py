"""Reads a dump of paired log-probabilities from a file, a folder, a run or arrays."""

import bisect
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from offbeat.auditing import fields
from offbeat.auditing.layouts import SequenceBatch, is_columnar_token_table, parse_batches
from offbeat.auditing.packing import is_packed, unpack_if_it_fits
from offbeat.auditing.padding import find_padding, remove_padding
from offbeat.data.blocks import Block, canonical_name
from offbeat.data.folders import abbreviate_names, distinct_files
from offbeat.data.tables import EmptyTable, is_hidden, is_table, read_blocks, read_npz
from offbeat.errors import InputError, explain_out_of_memory, notify
from offbeat.mismatch.paired import PairedLogprobs
from offbeat.mismatch.placeholders import MAX_LOGP
from offbeat.mismatch.rollouts import Rollouts, concatenate_rollouts
from offbeat.redaction import redacted
from offbeat.runs.folder import RunFolder

_MIN_BYTES_TO_DEDUPLICATE = 100  # smaller files can be identical by chance
_ARRAYS_NAME = "the arrays"

refuse_if_out_of_memory = explain_out_of_memory(
    InputError, "The log-probabilities do not fit in memory. Audit part of them."
)


@dataclass(frozen=True)
class Dump:
    """Paired log-probabilities, with where each sequence came from."""

    name: str
    paired: PairedLogprobs
    rollouts: Rollouts
    batch_starts: list[int]
    """The index of each batch's first sequence."""
    origins: list[Block]
    """Each batch's `SequenceBatch.origin`."""

    def location(self, sequence: int) -> str:
        """A sequence's file and line."""
        origin, row = self._origin_row(sequence)
        return origin.where(row)

    def preview(self, sequence: int) -> str:
        """The start of a sequence's text, if the dump has any."""
        origin, row = self._origin_row(sequence)
        return origin.columns["text"][row] if origin.columns else ""

    def _origin_row(self, sequence: int) -> tuple[Block, int]:
        batch = bisect.bisect_right(self.batch_starts, sequence) - 1
        return self.origins[batch], sequence - self.batch_starts[batch]


@refuse_if_out_of_memory
def read_dump(source: str | os.PathLike) -> Dump:
    """Read a file, a folder of files, or the log-probabilities that a run has saved."""
    if "://" in (name := os.fspath(source)):
        raise InputError(f"{redacted(name)} is a URL, not a file. Download it or, for a running server, use --server.")
    path = Path(source).expanduser()
    run = RunFolder(path)
    if run.checkpoint.is_file() and not run.logprobs.is_dir():
        raise InputError(f"{path} has no mismatch to audit. Only `tune`, and `train` with --lag, have one.")
    if run.config.is_file() and run.logprobs.is_dir():
        return _build_dump(str(path), _read_folder(run.logprobs))
    return _build_dump(str(path), _read_folder(path) if path.is_dir() else _read_file(path))


def dump_from_arrays(arrays: Mapping[str, Any]) -> Dump:
    """Make a dump from a mapping of field names to padded arrays, lists of sequences, or packed rows."""
    arrays = {canonical_name(name): values for name, values in arrays.items() if values is not None}
    arrays = unpack_if_it_fits(arrays, _ARRAYS_NAME)
    columns: dict[str, Any] = {}
    for name, values in arrays.items():
        if name in (*fields.SAMPLER, *fields.TRAINER, *fields.MASKS):
            columns[name] = fields.to_sequences(name, values)
        elif name not in fields.KNOWN:
            columns[name] = None  # only named, for the message about a misspelt field

    sizes = {name: len(sequences) for name, sequences in columns.items() if sequences is not None}
    if len(set(sizes.values())) > 1:
        raise InputError(f"The arrays hold unequal numbers of sequences: {sizes}.")
    count = max(sizes.values(), default=1)
    if not count:
        raise InputError("The arrays are empty.")

    if count == 1 and is_columnar_token_table(block := _as_columnar_token_table(columns, arrays)):
        return _build_dump(_ARRAYS_NAME, parse_batches([block]))

    if step_field := next((name for name in fields.STEP if name in arrays), None):
        steps = np.concatenate(list(fields.to_sequences(step_field, arrays[step_field])))
        if len(steps) not in (1, count):
            raise InputError(f"{step_field} has {len(steps)} entries, but there are {count} sequences.")
        columns[step_field] = np.broadcast_to(steps, count)
    for name in sorted(arrays.keys() & fields.OPTIONAL - {*fields.PACKING}):
        try:
            columns[name] = _optional_column(name, arrays[name], count)
        except InputError as error:
            notify(f"{error} It is left out.")
    return _build_dump(_ARRAYS_NAME, parse_batches([Block(_ARRAYS_NAME, "row", range(count), columns)]))


def _optional_column(name: str, values: Any, count: int) -> Any:
    is_batch = fields.is_list_of_sequences(values) or getattr(values, "ndim", 0) == 2
    if name in (*fields.WORKER, *fields.VERSION) or (name in fields.TURN and not is_batch):
        return fields.to_labels(name, values, count)
    rows = fields.to_sequences(name, values)
    if len(rows) != count:
        raise InputError(f"{name} has {len(rows)} rows, but there are {count} sequences.")
    return rows


def _as_columnar_token_table(columns: Mapping[str, Any], arrays: Mapping[str, Any]) -> Block:
    """A block of one row: `columns`, and those `arrays` that could give each token's sequence, position and step."""
    index_columns = {}
    for name in arrays.keys() & {*fields.SEQUENCE, *fields.POSITION, *fields.STEP, *fields.OPTIONAL}:
        values = arrays[name]
        index_columns[name] = [values.tolist() if hasattr(values, "tolist") else values]
    return Block(_ARRAYS_NAME, "row", [0], {**columns, **index_columns})


def list_files(folder: Path) -> list[Path]:
    """The files in `folder` at any depth, except hidden ones. A link to a folder is listed, and not followed."""
    entries = (entry for entry in sorted(folder.rglob("*")) if entry.is_symlink() or not entry.is_dir())
    return [entry for entry in entries if not any(is_hidden(Path(name)) for name in entry.relative_to(folder).parts)]


def _read_file(path: Path) -> Iterator[SequenceBatch]:
    # prime-rl keeps the step in the folder's name.
    match = re.fullmatch(r"(?:global_)?step_(\d+)", path.resolve().parent.name)
    blocks = read_blocks(path, fields.KNOWN.__contains__, read_arrays=_read_npz)
    return parse_batches(blocks, default_step=int(match[1]) if match else np.nan)


def _read_npz(file: IO[bytes], name: str, is_wanted: Callable[[str], bool]) -> dict[str, Any]:
    """Arrays with a common first axis: packed ones become one row, and optional ones that do not fit are left out."""
    arrays = read_npz(file, name, lambda key: is_wanted(key) and canonical_name(key) not in fields.OPTIONAL)
    for key in [key for key in arrays if canonical_name(key) in fields.OPTIONAL]:
        try:
            arrays[key] = read_npz(file, name, key.__eq__)[key]
        except InputError as error:
            notify(f"{error} It is left out.")
    named = {canonical_name(key): array for key, array in arrays.items()}
    if is_packed(named):
        return {key: array[None] if np.ndim(array) else array for key, array in arrays.items()}
    rows = next((np.shape(named[name])[:1] for name in fields.TRAINER if name in named), ())
    misfits = [
        key for key in arrays if canonical_name(key) in fields.OPTIONAL and np.shape(arrays[key])[:1] not in ((), rows)
    ]
    return arrays | dict.fromkeys(misfits)


def _read_folder(folder: Path) -> Iterator[SequenceBatch]:
    """Read every table of log-probabilities in a folder, and list the other files in a notice."""
    files = list_files(folder)
    tables = {file for file in files if is_table(file)}
    # An HTML file is probably the report of an earlier audit.
    skipped = [file for file in files if file not in tables and file.suffix.lower() != ".html"]
    tiny = {file for file in tables if file.stat().st_size < _MIN_BYTES_TO_DEDUPLICATE}

    has_logprobs = False
    for file in sorted([*tiny, *distinct_files(sorted(tables - tiny))]):
        batches = _read_file(file)
        try:  # the first batch shows what kind of table it is
            yield from itertools.islice(batches, 1)
            has_logprobs = True
        except EmptyTable:  # a worker that has yet to write
            continue
        except fields.NoLogProbsError:
            skipped.append(file)
        yield from batches

    names = abbreviate_names([str(file.relative_to(folder)) for file in sorted(skipped)])
    if not has_logprobs:
        hint = f" It has {names}; audit one by its name to see what it lacks." if skipped else ""
        raise InputError(f"{folder} holds no file with paired log-probabilities. offbeat.Recorder saves them.{hint}")
    if skipped:
        notify(f"Skipped {len(skipped)} of {folder}'s files, which are not tables of log-probabilities: {names}.")


def _build_dump(name: str, all_batches: Iterable[SequenceBatch]) -> Dump:
    """Concatenate the batches, remove any unmasked padding, and check that the values are log-probabilities."""
    batches = [batch for batch in all_batches if len(batch.lengths)]
    if not batches:
        raise InputError(f"There are no tokens in {name}: every sequence is empty or masked.")
    steps = np.concatenate([batch.steps for batch in batches])
    paired = PairedLogprobs(
        logp_train=np.concatenate([batch.logp_train for batch in batches]),
        logp_sampler=np.concatenate([batch.logp_sampler for batch in batches]),
        lengths=np.concatenate([batch.lengths for batch in batches]),
        steps=None if np.isnan(steps).all() else steps,
        is_control=any(batch.is_control for batch in batches),
    )

    may_be_padded = not paired.is_control and not any(batch.has_mask for batch in batches)
    if may_be_padded and (is_padding := find_padding(paired, name)) is not None:
        return _build_dump(name, remove_padding(batches, is_padding))

    batch_starts = [0, *itertools.accumulate(len(batch.lengths) for batch in batches[:-1])]
    rollouts = concatenate_rollouts([batch.rollouts for batch in batches])
    dump = Dump(name, paired, rollouts, batch_starts, [batch.origin for batch in batches])
    if not paired.is_control:
        _check_are_logprobs(dump, "trainer", paired.logp_train)
        _check_are_logprobs(dump, "sampler", paired.logp_sampler)
    return dump


def _check_are_logprobs(dump: Dump, side: str, values: np.ndarray) -> None:
    """Refuse probabilities or losses. One repeated positive value passes, to be diagnosed as a placeholder."""
    if not np.fmax.reduce(values) > MAX_LOGP:
        return

    # Sequence by sequence, since a dump may join the output of workers that differ.
    paired = dump.paired
    is_never_negative = ~(np.fmin.reduceat(values, paired.starts) < 0)
    positive = np.where(paired.repeat_per_token(is_never_negative) & (values > 0) & (values < np.inf), values, np.nan)
    minima, maxima = np.fmin.reduceat(positive, paired.starts), np.fmax.reduceat(positive, paired.starts)
    is_one_placeholder = np.fmin.reduce(minima) == np.fmax.reduce(maxima) >= 1
    if is_never_negative.all() and not is_one_placeholder:
        is_wrong = maxima > 0
    else:
        is_wrong = (maxima > MAX_LOGP) & (minima < maxima)
    if not is_wrong.any():
        return

    first = int(is_wrong.argmax())
    are_probabilities = maxima[is_wrong].max() <= 1.001
    kind, fix = ("probabilities", "Take their logs") if are_probabilities else ("losses", "Negate them")
    raise InputError(
        f"{dump.location(first)}: the {side}'s values, such as {maxima[first]:g}, are never negative, so they look "
        f"like {kind} rather than log-probabilities. {fix}."
    )
