"""Reads CSV and TSV as people and spreadsheets save them: any separator, decimal commas, titles and stray quotes."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace

from offbeat.data import headers
from offbeat.data.blocks import BadRowHook, Block, ReadOptions
from offbeat.data.headers import filled_width
from offbeat.data.limits import MAX_COLUMNS, MAX_DELIMITED_LINE_BYTES, check_column_count
from offbeat.data.numbers import DecimalMarkDetector, format_1_decimal_mark, is_number
from offbeat.data.text import LineBatches, notify_of_cut_off_line
from offbeat.errors import InputError

_SEPARATORS = ("\t", ";", "|", ",")
"""In order of preference. The comma comes last, since it may also be a decimal mark."""
_MIN_SAMPLE_LINES = 10
_MAX_SAMPLE_LINES = 200
_MAX_SAMPLE_CHARACTERS = 16 << 20
_ROWS_PER_BLOCK = 4096
_CELLS_PER_BLOCK = 1 << 22
# A quoted cell of up to this many lines is believed, even if each of its lines looks like a row.
_MAX_LINES_IN_DOUBTFUL_CELL = 3

_NumberedRow = tuple[int, list[str]]
"""The number of a row's last line, and its cells."""


def read_delimited(batches: LineBatches, name: str, on_bad_row: BadRowHook, options: ReadOptions) -> Iterator[Block]:
    """Infer the separator and the header from the first lines, and then stream the rows in blocks."""
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 28))  # a cell may hold a whole list
    lines = _Lines(batches, name)
    remaining_lines = iter(lines)
    sample = _take_sample(remaining_lines)
    if not sample:
        return

    separator = max(_SEPARATORS, key=lambda candidate: _count_consistent_rows(sample, candidate))
    if not options.is_format_1 and (top := _find_space_separated_header(sample)) is not None:
        separator = " "
        sample = ["\n"] * top + list(map(_normalise_spaces, [sample[top].lstrip("#% \t"), *sample[top + 1 :]]))
        remaining_lines = map(_normalise_spaces, remaining_lines)

    sample_rows = _try_split(sample, separator)
    if not sample_rows:
        raise InputError(f"{name} begins with a cell that is too long. Look for a quote that is never closed.")
    check_column_count(max(map(len, sample_rows)), name)
    header = headers.find_header(sample_rows)
    reader = csv.reader(sample, delimiter=separator, skipinitialspace=True)
    header_row = next(itertools.islice(reader, header.row_index, None))
    header_end = reader.line_num
    if options.is_format_1:
        options = replace(options, decimal_mark=format_1_decimal_mark(sample_rows[header.row_index + 1 :], separator))
    else:
        _check_header(sample_rows[header.row_index :], sample[:header_end], separator, name)
    names = headers.column_names(header_row, f"{name}, line {header_end}")
    if header.has_r_row_names:
        names.insert(0, "")

    body = itertools.chain(sample[header_end:], remaining_lines)
    if options.is_format_1:
        rows = _split_trusting_quotes(body, separator, header_end, name)
    else:
        splitter = _RowSplitter(separator, max(len(names), len(header_row)), sample[header_end:])
        rows = splitter.split(body, header_end, name, on_bad_row)

    mark_detector = DecimalMarkDetector(separator)
    batched_rows = _batch_data_rows(
        rows, lines, header_row, width=len(names), separator=separator, on_bad_row=on_bad_row, options=options
    )
    for line_numbers, block_rows in batched_rows:
        columns, original_names = headers.rows_to_columns(names, block_rows)
        yield Block(
            file=name,
            unit="line",
            row_numbers=line_numbers,
            columns=columns,
            original_names=original_names,
            is_all_text=True,
            decimal_marks=mark_detector.update(columns),
            options=options,
        )


class _Lines:
    """A file's lines as text. It checks their widths, and remembers whether the last one lacked its newline."""

    def __init__(self, batches: LineBatches, name: str) -> None:
        self.name = name
        self._batches = batches
        self._count = 0
        self._lacks_final_newline = False

    def __iter__(self) -> Iterator[str]:
        for batch in self._batches:
            if max(map(len, batch)) > MAX_COLUMNS:
                self._check_widths(batch)
            self._count += len(batch)
            self._lacks_final_newline = not batch[-1].endswith(b"\n")
            yield from map(bytes.decode, batch)

    def is_unterminated(self, line_number: int) -> bool:
        return self._lacks_final_newline and line_number == self._count

    def _check_widths(self, batch: list[bytes]) -> None:
        """Check the limits before a line is split. Cells count up to a quote or bracket, which may open a list."""
        for line_number, line in enumerate(batch, self._count + 1):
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
    numbered_rows: Iterator[_NumberedRow],
    lines: _Lines,
    header_row: list[str],
    *,
    width: int,
    separator: str,
    on_bad_row: BadRowHook,
    options: ReadOptions,
) -> Iterator[tuple[list[int], list[list[str]]]]:
    """Yield each block's line numbers and rows, padded to `width`, without blank rows, comments and a cut-off end."""
    first_name = header_row[0] if header_row else ""
    has_comments = (separator == " " or first_name.startswith("# ")) and not options.is_format_1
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


def _check_header(rows_from_header: list[list[str]], lines_to_header: list[str], separator: str, name: str) -> None:
    extra_lines = sum(cell.count("\n") for cell in rows_from_header[0])
    if extra_lines and not _well_formed_row(separator).fullmatch("".join(lines_to_header[-1 - extra_lines :])):
        raise InputError(f"{name}: a quote in or above the header is never closed. Remove it.")
    if headers.starts_with_data(rows_from_header):
        raise headers.missing_header_error(f"{name}, line {len(lines_to_header)}")


def _split_trusting_quotes(
    lines: Iterator[str], separator: str, lines_before: int, name: str
) -> Iterator[_NumberedRow]:
    """Split lines as a format-1 run did, when a stray quote could swallow rows."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            yield lines_before + reader.line_num, row
    except csv.Error as error:
        raise InputError(f"{name}, line {lines_before + reader.line_num}: {error}.") from error


def _well_formed_row(separator: str) -> re.Pattern[str]:
    """Match a row in which every quote that opens a cell is closed at the cell's end."""
    escaped = re.escape(separator)
    padding = "" if separator == " " else " *"
    quoted = rf'"(?:[^"]++|"")*+"{padding}'
    unquoted = rf'[^"\n{escaped}][^\n{escaped}]*+'
    cell = rf" *+(?:{quoted}|{unquoted}|)"
    return re.compile(rf"(?:{cell}{escaped})*+{cell}\n?")


class _RowSplitter:
    """Splits lines into rows. A quoted cell may span lines, but a stray quote must not swallow the rows after it.

    The two are distinguished by whether the lines inside the quotes look like the sample's rows.
    """

    def __init__(self, separator: str, width: int, sample: list[str]) -> None:
        self._separator = separator
        self._width = width
        self._well_formed = _well_formed_row(separator)

        lines = [line for line in sample if line.strip()]
        rows = [row for row in map(self._split_ignoring_quotes, lines) if len(row) == width]
        columns = enumerate(zip(*rows[:20], strict=True))
        self._numeric_columns = [index for index, cells in columns if sum(map(is_number, cells)) > len(cells) / 2]
        self._file_uses_quotes = any(
            self._well_formed.fullmatch(line) for line in lines if line.startswith('"') or f'{separator}"' in line
        )

    def split(
        self, lines: Iterator[str], lines_before: int, name: str, on_bad_row: BadRowHook
    ) -> Iterator[_NumberedRow]:
        line_number = lines_before
        row_lines: list[str] = []  # what the csv reader has consumed for its current row
        pushed_back: deque[str] = deque()

        def feed() -> Iterator[str]:
            while line := pushed_back.popleft() if pushed_back else next(lines, ""):
                row_lines.append(line)
                yield line

        while True:
            try:
                for row in csv.reader(feed(), delimiter=self._separator, skipinitialspace=True):
                    if '"' in row_lines[0] and self._has_stray_quote(row_lines, row, f"{name}, line {line_number + 1}"):
                        break
                    line_number += len(row_lines)
                    row_lines.clear()
                    yield line_number, row
                else:
                    return
            except csv.Error as error:
                where = f"{name}, line {line_number + 1}"
                raise InputError(f"{where}: {error}. Look for a quote that is never closed.") from None

            # Read the line with the stray quote as plain text, and start again with the lines that it swallowed.
            row = self._split_ignoring_quotes(row_lines[0])
            line_number += 1
            pushed_back.extendleft(reversed(row_lines[1:]))
            row_lines.clear()
            has_quoted_cells = any(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in row)
            if len(row) == self._width and not has_quoted_cells:
                yield line_number, row
            else:
                problem = 'a quote opens a cell and does not close it. Double it, as "".'
                on_bad_row(InputError(f"{name}, line {line_number}: {problem}"))

    def _has_stray_quote(self, lines: list[str], row: list[str], where: str) -> bool:
        """Whether the csv reader made `row` from `lines` because of a quote in the first line that is only text."""
        if len(lines) == 1 and len(row) >= self._width and not row[-1].endswith("\n"):
            return False
        if not self._well_formed.fullmatch("".join(lines)):
            is_cut_off = len(lines) == 1 and not lines[0].endswith("\n")
            return not is_cut_off or self._looks_like_a_row(lines[0])

        # Two stray quotes make a well-formed cell, whose lines are each a row.
        lines = [line for line in lines if line.strip()]
        if len(lines) == 1 or not self._looks_like_a_row(lines[0]):
            return False
        if sum(map(self._looks_like_a_row, lines)) < 0.9 * len(lines):
            return False
        has_numeric_columns = len(self._numeric_columns) > 1
        if has_numeric_columns and not self._file_uses_quotes:
            return True
        is_full = all(cell.strip() for line in lines for cell in self._split_ignoring_quotes(line))
        is_doubtful = has_numeric_columns or (self._width > 1 and is_full and not self._file_uses_quotes)
        if is_doubtful and len(lines) > _MAX_LINES_IN_DOUBTFUL_CELL:
            raise InputError(
                f"{where}: a quote opens a cell of {len(lines)} lines, which each look like a row. If the quote is "
                'part of the text, quote its cell and double it, as "". Otherwise save the table as JSON Lines.'
            )
        return False

    def _looks_like_a_row(self, line: str) -> bool:
        row = self._split_ignoring_quotes(line)
        return len(row) == self._width and all(is_number(row[index].strip('" ')) for index in self._numeric_columns)

    def _split_ignoring_quotes(self, line: str) -> list[str]:
        return next(csv.reader([line], delimiter=self._separator, skipinitialspace=True, quoting=csv.QUOTE_NONE), [])
