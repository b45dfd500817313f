"""Splits lines of delimited text into rows, where a quote may open a cell of several lines or be only text."""

import csv
import re
from collections import deque
from collections.abc import Iterator

from offbeat.data.blocks import BadRowHook
from offbeat.data.numbers import is_number
from offbeat.errors import InputError

# A quoted cell of up to this many lines is believed, even if each of its lines looks like a row.
_MAX_LINES_IN_DOUBTFUL_CELL = 3

NumberedRow = tuple[int, list[str]]
"""The number of a row's last line, and its cells."""


def split_trusting_quotes(lines: Iterator[str], separator: str, lines_before: int, name: str) -> Iterator[NumberedRow]:
    """Split lines as a format-1 run did, when a stray quote could swallow rows."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            yield lines_before + reader.line_num, row
    except csv.Error as error:
        raise InputError(f"{name}, line {lines_before + reader.line_num}: {error}.") from error


def well_formed_row(separator: str) -> re.Pattern[str]:
    """Match a row in which every quote that opens a cell is closed at the cell's end."""
    escaped = re.escape(separator)
    padding = "" if separator == " " else " *"
    quoted = rf'"(?:[^"]++|"")*+"{padding}'
    unquoted = rf'[^"\n{escaped}][^\n{escaped}]*+'
    cell = rf" *+(?:{quoted}|{unquoted}|)"
    return re.compile(rf"(?:{cell}{escaped})*+{cell}\n?")


class RowSplitter:
    """Splits lines into rows. A quoted cell may span lines, but a stray quote must not swallow the rows after it.

    The two are distinguished by whether the lines inside the quotes look like the sample's rows.
    """

    def __init__(self, separator: str, width: int, sample: list[str]) -> None:
        self._separator = separator
        self._width = width
        self._well_formed = well_formed_row(separator)

        lines = [line for line in sample if line.strip()]
        rows = [row for row in map(self._split_ignoring_quotes, lines) if len(row) == width]
        columns = enumerate(zip(*rows[:20], strict=True))
        self._numeric_columns = [index for index, cells in columns if sum(map(is_number, cells)) > len(cells) / 2]
        self._file_uses_quotes = any(
            self._well_formed.fullmatch(line) for line in lines if line.startswith('"') or f'{separator}"' in line
        )

    def split(
        self, lines: Iterator[str], lines_before: int, name: str, on_bad_row: BadRowHook
    ) -> Iterator[NumberedRow]:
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
