"""From lines to rows. A quoted cell may span lines, but a stray quote must not swallow the rows after it."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator

from offbeat.data.blocks import BadRowHook
from offbeat.data.headers import is_number
from offbeat.errors import InputError

_FEW_LINES = 3


def split_line(line: str, separator: str) -> list[str]:
    """With quotes as ordinary characters."""
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True, quoting=csv.QUOTE_NONE), [])


class Quotes:
    """Tells a quote that opens a cell from one that is only text, by what the table's rows are like."""

    def __init__(self, separator: str, width: int, sample: list[str]) -> None:
        self.separator, self.width = separator, width
        mark = re.escape(separator)
        cell = rf' *+(?:"(?:[^"]++|"")*+"{"" if separator == " " else " *"}|[^"\n{mark}][^\n{mark}]*+|)'
        self._well_formed = re.compile(rf"(?:{cell}{mark})*+{cell}\n?")
        lines = [line for line in sample if line.strip()]
        rows = [row for line in lines if len(row := split_line(line, separator)) == width]
        columns = enumerate(zip(*rows[:20], strict=True))
        self._numeric = [index for index, cells in columns if sum(map(is_number, cells)) > len(cells) / 2]
        self._is_written_with_quotes = any(
            self.is_well_formed(line) for line in lines if line.startswith('"') or f'{separator}"' in line
        )

    def is_well_formed(self, text: str) -> bool:
        return bool(self._well_formed.fullmatch(text))

    def rows(
        self, lines: Iterable[str], lines_before: int, name: str, on_bad_row: BadRowHook
    ) -> Iterator[tuple[int, list[str]]]:
        """Each row, after the number of its last line."""
        lines, place = iter(lines), lines_before
        taken: list[str] = []
        returned: deque[str] = deque()

        def feed() -> Iterator[str]:
            while line := returned.popleft() if returned else next(lines, ""):
                taken.append(line)
                yield line

        while True:
            try:
                for row in csv.reader(feed(), delimiter=self.separator, skipinitialspace=True):
                    if '"' in taken[0] and self._begins_with_a_stray(taken, row, f"{name}, line {place + 1}"):
                        break
                    place += len(taken)
                    taken.clear()
                    yield place, row
                else:
                    return
            except csv.Error as error:
                raise InputError(f"{name}, line {place + 1}: {error}. Look for a quote that is never closed.") from None
            row, place = split_line(taken[0], self.separator), place + 1
            returned.extendleft(reversed(taken[1:]))
            taken.clear()
            has_quoted_cells = any(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in row)
            if len(row) == self.width and not has_quoted_cells:
                yield place, row
            else:
                on_bad_row(
                    InputError(f'{name}, line {place}: a quote opens a cell and does not close it. Double it, as "".')
                )

    def _begins_with_a_stray(self, lines: list[str], row: list[str], where: str) -> bool:
        if len(lines) == 1 and len(row) >= self.width and not row[-1].endswith("\n"):
            return False
        if not self.is_well_formed("".join(lines)):
            is_cut_off = len(lines) == 1 and not lines[0].endswith("\n")
            return not is_cut_off or self._is_row(lines[0])
        # Two stray quotes make a sound cell, whose lines are each a row.
        lines = [line for line in lines if line.strip()]
        if len(lines) == 1 or not (self._is_row(lines[0]) and sum(map(self._is_row, lines)) >= 0.9 * len(lines)):
            return False
        if len(self._numeric) > 1:
            return True
        is_full = all(cell.strip() for line in lines for cell in split_line(line, self.separator))
        if self.width > 1 and is_full and len(lines) > _FEW_LINES and not self._is_written_with_quotes:
            raise InputError(
                f"{where}: a quote opens a cell of {len(lines)} lines, which each look like a row. If the quote is "
                'part of the text, quote its cell and double it, as "". Otherwise save the table as JSON Lines.'
            )
        return False

    def _is_row(self, line: str) -> bool:
        row = split_line(line, self.separator)
        return len(row) == self.width and all(is_number(row[index].strip('" ')) for index in self._numeric)
