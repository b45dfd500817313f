"""Reads CSV and TSV as people and spreadsheets save them: any separator, decimal commas, titles and stray quotes."""

import csv
import importlib.util
import itertools
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from offbeat.data import arrow_csv, headers
from offbeat.data.blocks import BadRowHook, Block, ReadOptions, canonical_name
from offbeat.data.headers import filled_width
from offbeat.data.limits import MAX_COLUMNS, MAX_DELIMITED_LINE_BYTES, check_column_count
from offbeat.data.numbers import DecimalMarkDetector, format_1_decimal_mark, is_number
from offbeat.data.quoting import NumberedRow, RowSplitter, split_trusting_quotes, well_formed_row
from offbeat.data.text import LineBatches, notify_of_cut_off_line
from offbeat.errors import InputError

_SEPARATORS = ("\t", ";", "|", ",")
"""In order of preference. The comma comes last, since it may also be a decimal mark."""
_MIN_SAMPLE_LINES = 10
_MAX_SAMPLE_LINES = 200
_MAX_SAMPLE_CHARACTERS = 16 << 20
_ROWS_PER_BLOCK = 4096
_CELLS_PER_BLOCK = 1 << 22
_LINES_BEFORE_ARROW = _ROWS_PER_BLOCK + _MAX_SAMPLE_LINES
_MAX_BATCHES_BEFORE_ARROW, _BATCHES_FOR_ARROW = 64, 16


def read_delimited(batches: LineBatches, name: str, on_bad_row: BadRowHook, options: ReadOptions) -> Iterator[Block]:
    """Infer the separator and the header from the first lines, and then stream the rows in blocks."""
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 28))  # a cell may hold a whole list
    head = _take_batches(batches, _LINES_BEFORE_ARROW)
    uses_arrow = _may_use_arrow(head, options)
    lines = _Lines(iter(head) if uses_arrow else itertools.chain(head, batches), name)
    remaining_lines = iter(lines)
    sample = _take_sample(remaining_lines)
    if not sample:
        return

    separator = max(_SEPARATORS, key=lambda candidate: _count_consistent_rows(sample, candidate))
    if not options.is_format_1 and (top := _find_space_separated_header(sample)) is not None:
        separator = " "
        sample = ["\n"] * top + list(map(_normalise_spaces, [sample[top].lstrip("#% \t"), *sample[top + 1 :]]))
    dialect = _find_dialect(sample, separator, name, options)
    mark_detector = DecimalMarkDetector(separator)

    block = None
    for block in _read_carefully(
        dialect, sample[dialect.header_end :], remaining_lines, lines, dialect.header_end, mark_detector, on_bad_row
    ):
        yield block
    if uses_arrow:
        lines_before = lines.count
        if block is not None and separator != " ":
            lines_before, batches = yield from _read_with_arrow(dialect, batches, lines_before, block, mark_detector)
        lines = _Lines(batches, name, lines_before)
        yield from _read_carefully(dialect, [], iter(lines), lines, lines_before, mark_detector, on_bad_row)


@dataclass(frozen=True)
class _Dialect:
    """What a file's first lines show about all of it."""

    file: str
    separator: str
    names: list[str]
    header_row: list[str]
    header_end: int
    """The number of lines before the rows of data."""
    sample: list[str]
    """The first lines of data."""
    options: ReadOptions

    def block(self, line_numbers: Sequence[int], cells_by_column: Iterable[Any], marks: DecimalMarkDetector) -> Block:
        columns, original_names = headers.name_columns(self.names, cells_by_column)
        texts = {
            name: dict.fromkeys(cells.tolist()) if isinstance(cells, np.ndarray) else cells
            for name, cells in columns.items()
            if isinstance(cells[0], str)
        }
        return Block(
            file=self.file,
            unit="line",
            row_numbers=line_numbers,
            columns=columns,
            original_names=original_names,
            is_all_text=True,
            decimal_marks=marks.update(texts),
            options=self.options,
        )


def _find_dialect(sample: list[str], separator: str, name: str, options: ReadOptions) -> _Dialect:
    sample_rows = _try_split(sample, separator)
    if not sample_rows:
        raise InputError(f"{name} begins with a cell that is too long. Look for a quote that is never closed.")
    check_column_count(max(map(len, sample_rows)), name)
    header = headers.find_header(sample_rows)
    reader = csv.reader(sample, delimiter=separator, skipinitialspace=True)
    for _ in range(header.row_index):
        next(reader)
    header_start, header_row, header_end = reader.line_num, next(reader), reader.line_num
    rows_from_header = sample_rows[header.row_index :]

    if options.is_format_1:
        options = replace(options, decimal_mark=format_1_decimal_mark(rows_from_header[1:], separator))
    elif not (options.has_numbered_columns and headers.numbers_its_columns(header_row)):
        _check_header_quotes(header_row, sample[:header_end], separator, name)
        if headers.starts_with_data(rows_from_header):
            if not options.has_numbered_columns:
                where = f"{name}, line {header_end}"
                raise headers.missing_header_error(where, takes_positions=options.is_label is not None)
            header_row, header_end = list(map(str, range(max(map(filled_width, rows_from_header[:2]))))), header_start
            return _Dialect(name, separator, header_row, [], header_end, sample[header_end:], options)
    names = headers.column_names(header_row, f"{name}, line {header_end}")
    if header.has_r_row_names:
        names.insert(0, "")
    return _Dialect(name, separator, names, header_row, header_end, sample[header_end:], options)


def _read_carefully(
    dialect: _Dialect,
    sampled_lines: list[str],
    other_lines: Iterator[str],
    lines: "_Lines",
    lines_before: int,
    marks: DecimalMarkDetector,
    on_bad_row: BadRowHook,
) -> Iterator[Block]:
    """Read lines with the `csv` module, allowing for stray quotes and for rows of any width."""
    separator, width = dialect.separator, len(dialect.names)
    body = itertools.chain(sampled_lines, map(_normalise_spaces, other_lines) if separator == " " else other_lines)
    if dialect.options.is_format_1:
        rows = split_trusting_quotes(body, separator, lines_before, dialect.file)
    else:
        splitter = RowSplitter(separator, max(width, len(dialect.header_row)), dialect.sample)
        rows = splitter.split(body, lines_before, dialect.file, on_bad_row)
    for line_numbers, block_rows in _batch_data_rows(rows, lines, dialect, on_bad_row):
        yield dialect.block(line_numbers, zip(*block_rows, strict=True), marks)


def _take_batches(batches: LineBatches, min_lines: int) -> list[list[bytes]]:
    """Batches until they have so many lines or fill a few megabytes, unless the file ends first."""
    taken: list[list[bytes]] = []
    while (
        sum(map(len, taken)) < min_lines and len(taken) < _MAX_BATCHES_BEFORE_ARROW and (batch := next(batches, None))
    ):
        taken.append(batch)
    return taken


def _may_use_arrow(head: list[list[bytes]], options: ReadOptions) -> bool:
    """Whether the file goes on after these first lines, which end outside any quoted cell."""
    if options.is_label is None or options.is_format_1 or sum(map(len, head)) < _LINES_BEFORE_ARROW:
        return False
    has_even_quotes = sum(line.count(b'"') for batch in head for line in batch) % 2 == 0
    return has_even_quotes and head[-1][-1].endswith(b"\n") and importlib.util.find_spec("pyarrow") is not None


def _read_with_arrow(
    dialect: _Dialect, batches: LineBatches, lines_before: int, text_block: Block, marks: DecimalMarkDetector
) -> Generator[Block, None, tuple[int, LineBatches]]:
    """Read until the lines are irregular. Return the number of lines so far, and the batches that are left."""
    width, types = len(dialect.names), _arrow_types(dialect, text_block, marks)

    def parse_next(types: dict[int, str]) -> tuple[list[bytes], list[Any] | None]:
        lines = list(itertools.chain.from_iterable(itertools.islice(batches, _BATCHES_FOR_ARROW)))
        # Only the careful reader can tell whether a last line without a newline was cut off.
        is_whole = bool(lines) and lines[-1].endswith(b"\n")
        return lines, arrow_csv.parse_lines(lines, dialect.separator, types, width) if is_whole else None

    with ThreadPoolExecutor(1) as pool:  # which parses the next lines while the caller uses these
        upcoming = pool.submit(parse_next, types)
        while True:
            lines, typed_columns = upcoming.result()
            columns = typed_columns
            if columns is None and lines and lines[-1].endswith(b"\n"):
                columns = arrow_csv.parse_lines(lines, dialect.separator, {}, width)
            if columns is None or _may_have_rows_to_skip(columns[0], dialect.names[0]):
                return lines_before, itertools.chain(filter(None, [lines]), batches)
            if typed_columns is not None:
                upcoming = pool.submit(parse_next, types)
            block = dialect.block(range(lines_before + 1, lines_before + 1 + len(lines)), columns, marks)
            if typed_columns is None:
                upcoming = pool.submit(parse_next, types := _arrow_types(dialect, block, marks))
            lines_before += len(lines)
            yield block


def _arrow_types(dialect: _Dialect, text_block: Block, marks: DecimalMarkDetector) -> dict[int, str]:
    given_mark = dialect.options.decimal_mark

    def column_type(name: str) -> str:
        has_points = marks.has_decimal_points(name) and given_mark != ","
        return arrow_csv.column_type(text_block, name, has_decimal_points=has_points)

    return {
        position: column_type(canonical_name(name)) if name else "int64" for position, name in enumerate(dialect.names)
    }


def _may_have_rows_to_skip(first_column: np.ndarray, first_name: str) -> bool:
    """Whether a row may be empty, a comment, or the header again."""
    if first_column.dtype != object:
        return bool(np.isnan(first_column).any())
    return any(not cell.strip() or cell.startswith("#") or cell == first_name for cell in set(first_column))


class _Lines:
    """A file's lines as text. It checks their widths, and remembers whether the last one lacked its newline."""

    def __init__(self, batches: LineBatches, name: str, lines_before: int = 0) -> None:
        self.name = name
        self._batches = batches
        self.count = lines_before
        self._lacks_final_newline = False

    def __iter__(self) -> Iterator[str]:
        for batch in self._batches:
            if max(map(len, batch)) > MAX_COLUMNS:
                self._check_widths(batch)
            self.count += len(batch)
            self._lacks_final_newline = not batch[-1].endswith(b"\n")
            yield from map(bytes.decode, batch)

    def is_unterminated(self, line_number: int) -> bool:
        return self._lacks_final_newline and line_number == self.count

    def _check_widths(self, batch: list[bytes]) -> None:
        """Check the limits before a line is split. Cells count up to a quote or bracket, which may open a list."""
        for line_number, line in enumerate(batch, self.count + 1):
            openings = [line.find(b'"'), line.find(b"[")]
            end = min((position for position in openings if position >= 0), default=len(line))
            cell_count = 1 + max(line.count(separator.encode(), 0, end) for separator in _SEPARATORS)
            if cell_count > 2 * MAX_COLUMNS or line_number == 1:  # decimal commas may double the count
                check_column_count(cell_count, f"{self.name}, line {line_number},")
            if len(line) > MAX_DELIMITED_LINE_BYTES:
                raise InputError(
                    f"{self.name}, line {line_number}, is over {MAX_DELIMITED_LINE_BYTES >> 20} MiB long, the limit "
                    "for a table of text. Save it with a row to a line, or as arrays in NPZ."
                )


def _batch_data_rows(
    numbered_rows: Iterator[NumberedRow], lines: _Lines, dialect: _Dialect, on_bad_row: BadRowHook
) -> Iterator[tuple[list[int], list[list[str]]]]:
    """Yield each block's line numbers and full-width rows, without blank rows, comments and a cut-off end."""
    header_row, width, separator = dialect.header_row, len(dialect.names), dialect.separator
    first_name = header_row[0] if header_row else ""
    has_comments = (separator == " " or first_name.startswith("# ")) and not dialect.options.is_format_1
    rows_per_block = min(_ROWS_PER_BLOCK, _CELLS_PER_BLOCK // max(1, width))
    line_numbers: list[int] = []
    rows: list[list[str]] = []
    for line_number, row in numbered_rows:
        if len(row) != width or not row or not row[0] or row[0] == first_name:
            filled = filled_width(row)
            if not filled or row == header_row:  # an empty row, or files joined end to end
                continue
            if lines.is_unterminated(line_number) and len(row) < width:
                notify_of_cut_off_line(lines.name, line_number)
                break
            if has_comments and row[0].startswith("#"):  # as numpy.savetxt writes a footer
                continue
            if filled > width or (separator == " " and filled < width):  # spaces do not show which cell is empty
                on_bad_row(_width_error(filled, width, f"{lines.name}, line {line_number}"))
                continue
            row = row[:width] + [""] * (width - len(row))
        if len(rows) == rows_per_block:
            yield line_numbers, rows
            line_numbers, rows = [], []
        line_numbers.append(line_number)
        rows.append(row)

    if len(rows) > 1 and lines.is_unterminated(line_numbers[-1]) and _is_cut_off(rows[-1][-1], rows[-2][-1]):
        notify_of_cut_off_line(lines.name, line_numbers.pop())
        rows.pop()
    if rows:
        yield line_numbers, rows


def _width_error(cell_count: int, width: int, where: str) -> InputError:
    if cell_count > width:
        advice = "Name every column, and quote cells that hold the separator"
    else:
        advice = "Write NA for an empty one"
    return InputError(f"{where}: {cell_count} cells, but the header names {width} columns. {advice}.")


def _is_cut_off(last_cell: str, cell_above: str) -> bool:
    """Whether a file ends in half a list or half a number. A missing newline is no proof: many files lack one."""
    if cell_above.rstrip().endswith("]"):
        return not last_cell.rstrip().endswith("]")
    return bool(is_number(cell_above) and re.fullmatch(r"[-+]?|[-+]?[\d.,]+e[-+]?", last_cell.strip(), re.IGNORECASE))


def _take_sample(lines: Iterator[str]) -> list[str]:
    """Enough lines to infer the dialect from. They are split several times, so long lines mean fewer."""
    sample, size = [], 0
    for line in lines:
        sample.append(line)
        size += len(line)
        if len(sample) >= _MAX_SAMPLE_LINES or (size > _MAX_SAMPLE_CHARACTERS and len(sample) >= _MIN_SAMPLE_LINES):
            break
    return sample


def _try_split(lines: list[str], separator: str) -> list[list[str]]:
    try:
        return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []


def _count_consistent_rows(lines: list[str], separator: str) -> int:
    """How many rows the separator splits into the same number of cells."""
    if not any(separator in line for line in lines):
        return 0
    widths = Counter(len(row) for row in _try_split(lines, separator) if len(row) > 1)
    return max(widths.values(), default=0)


def _find_space_separated_header(lines: list[str]) -> int | None:
    """The index of the header's line, if the table is mostly numbers with spaces between them. Prose is not."""
    line_indices = [index for index, line in enumerate(lines) if line.strip()]
    rows = [lines[index].split(maxsplit=20)[:20] for index in line_indices]
    is_data = [_is_mostly_numbers(row) and not row[0].startswith("#") for row in rows]
    if not any(is_data):
        return None

    # A title such as "Run 3 of 7" is followed by the header, and not by more numbers.
    consecutive_data = (index for index in range(len(rows) - 1) if is_data[index] and is_data[index + 1])
    first_data = next(consecutive_data, is_data.index(True))
    body_rows = sum(not row[0].startswith("#") for row in rows[first_data:])
    if sum(is_data) < 0.8 * body_rows or first_data > sum(is_data) + 5:
        return None

    header_index = line_indices[max(0, first_data - 1)]
    header = lines[header_index]
    if " " not in header.strip() or any(separator in header for separator in ";|,"):
        return None
    extra_tabs_in_data = lines[line_indices[first_data]].count("\t") - header.count("\t")
    is_tab_separated = "\t" in header and extra_tabs_in_data in (0, 1)
    return None if is_tab_separated else header_index


def _is_mostly_numbers(row: list[str]) -> bool:
    return len(row) > 1 and sum(is_number(cell.strip('"')) for cell in row) >= len(row) / 2


def _normalise_spaces(line: str) -> str:
    ending = "\n" if line.endswith("\n") else ""
    return line.replace("\t", " ").strip(" \n") + ending


def _check_header_quotes(header_row: list[str], lines_to_header: list[str], separator: str, name: str) -> None:
    extra_lines = sum(cell.count("\n") for cell in header_row)
    if extra_lines and not well_formed_row(separator).fullmatch("".join(lines_to_header[-1 - extra_lines :])):
        raise InputError(f"{name}: a quote in or above the header is never closed. Remove it.")
