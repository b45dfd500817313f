"""CSV and TSV as people and spreadsheets save them: any separator, decimal commas, titles, empty rows."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator

from offbeat.data.blocks import BadRowHook, Block, DecimalMark, canonical
from offbeat.data.text import decoded, skip_cut_off
from offbeat.errors import InputError

_SEPARATORS = ("\t", ";", "|", ",")
_SAMPLE_LINES = 200
_ROWS_A_BLOCK = 4096
_NUMBER = re.compile(r"[-+\u2212]?[\d.,]*\d[.,]?(e[-+]?\d+)?", re.IGNORECASE)
# Not three digits after the mark, or nothing but a zero before it: so it cannot be a mark for thousands.
_DECIMAL = {
    mark: re.compile(rf"(?<!\d)0?\{mark}\d|\d{{4}}\{mark}\d|\{mark}(\d\d?|\d{{4,}})(?![\d.,])") for mark in ".,"
}


def read_delimited(batches: Iterator[list[bytes]], name: str, on_bad_row: BadRowHook) -> Iterator[Block]:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 28))  # a cell may hold a whole list
    lines = _Lines(batches)
    stream = iter(lines)
    sample = list(itertools.islice(stream, _SAMPLE_LINES))
    if not sample:
        return
    separator = max(_SEPARATORS, key=lambda candidate: _fit(sample, candidate))
    sample_rows = _split(sample, separator)
    header_index = _header_index(sample_rows, name)
    mark = _decimal_mark(sample_rows[header_index + 1 :], separator)

    reader = csv.reader(itertools.chain(sample, stream), delimiter=separator, skipinitialspace=True)
    try:
        header = next(itertools.islice(reader, header_index, None))
        names, width = _column_names(header, name, reader.line_num), _filled_width(header)
        rows: list[list[str]] = []
        places: list[int] = []
        for row in reader:
            if len(row) != width or not row[0] or row[0] == header[0]:
                if not _filled_width(row) or row == header:  # an empty row, or files joined end to end
                    continue
                if lines.is_cut_at(reader.line_num) and len(row) < width:
                    skip_cut_off(name, reader.line_num)
                    break
                if _filled_width(row) > width:
                    on_bad_row(_too_wide(row, width, f"{name}, line {reader.line_num}"))
                    continue
                row = row[:width] + [""] * (width - len(row))
            if len(rows) == _ROWS_A_BLOCK:
                yield _block(name, places, names, rows, mark)
                rows, places = [], []
            rows.append(row)
            places.append(reader.line_num)
    except csv.Error as error:
        raise InputError(f"{name}, line {reader.line_num}: {error}.") from error
    if len(rows) > 1 and lines.is_cut_at(places[-1]) and _ends_mid_cell(rows[-1][-1], rows[-2][-1]):
        skip_cut_off(name, places.pop())
        rows.pop()
    if rows:
        yield _block(name, places, names, rows, mark)


class _Lines:
    """Decoded lines, remembering whether the last one lacked its end."""

    def __init__(self, batches: Iterator[list[bytes]]) -> None:
        self._batches, self._count, self._is_open_ended = batches, 0, False

    def __iter__(self) -> Iterator[str]:
        for batch in self._batches:
            self._count, self._is_open_ended = self._count + len(batch), not batch[-1].endswith(b"\n")
            yield from map(decoded, batch)

    def is_cut_at(self, line: int) -> bool:
        return self._is_open_ended and line == self._count


def _split(lines: list[str], separator: str) -> list[list[str]]:
    try:
        return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []


def _filled_width(row: list[str]) -> int:
    """Up to the last cell that holds something."""
    return next((index + 1 for index in reversed(range(len(row))) if row[index].strip(" \t\x1a\xa0")), 0)


def _fit(lines: list[str], separator: str) -> int:
    """How many lines it splits into the same number of cells. A header's commas are no decimals, so ties
    go to the separators that are listed first."""
    widths = Counter(len(row) for row in _split(lines, separator) if len(row) > 1)
    return max(widths.values(), default=0)


def _header_index(rows: list[list[str]], name: str) -> int:
    """The first row that names about as many columns as the data has. Titles above it fill fewer."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    counts = Counter(count for count in filled if count)
    usual = max(counts, key=lambda count: (counts[count], count), default=0)
    # The first names may be missing: pandas gives its index none.
    reaches = [count >= 2 and _filled_width(row) >= usual for count, row in zip(filled, rows, strict=True)]
    index = next(index for index, count in enumerate(filled) if count >= usual or reaches[index])
    if usual and all(_NUMBER.fullmatch(cell.strip()) for cell in rows[index] if cell.strip()):
        raise InputError(f"{name}, line {index + 1}: expected a header that names the columns, but found numbers.")
    return index


def _column_names(header: list[str], name: str, line: int) -> list[str]:
    names = [cell.lstrip("#\ufeff").strip() for cell in header[: _filled_width(header)]]
    repeated = [column for column, count in Counter(map(canonical, names)).items() if column and count > 1]
    if repeated:
        raise InputError(f"{name}, line {line}: two columns are called {repeated[0]!r}. Rename or remove one.")
    return names


def _decimal_mark(rows: list[list[str]], separator: str) -> DecimalMark:
    numbers = " ".join(cell for row in rows for cell in row if _NUMBER.fullmatch(cell.strip()))
    points, commas = (len(_DECIMAL[mark].findall(numbers)) for mark in ".,")
    if points or commas:
        return "." if points >= commas else ","
    if "." in numbers and "," not in numbers:
        return "."
    return "," if separator == ";" and "," in numbers else None


def _too_wide(row: list[str], width: int, where: str) -> InputError:
    return InputError(
        f"{where}: {_filled_width(row)} cells, but the header names {width} columns. "
        "Quote cells that hold the separator."
    )


def _ends_mid_cell(cell: str, above: str) -> bool:
    """Many whole files lack a final newline, so only a cell that stops making sense counts as cut."""
    if above.rstrip().endswith("]"):
        return not cell.rstrip().endswith("]")
    return bool(_NUMBER.fullmatch(above.strip()) and re.fullmatch(r"[-+]?|[-+]?[\d.,]+e[-+]?", cell.strip(), re.I))


def _block(name: str, places: list[int], names: list[str], rows: list[list[str]], mark: DecimalMark) -> Block:
    # A column without a name is an index that pandas or a spreadsheet added.
    columns = {canonical(column): cells for column, cells in zip(names, zip(*rows, strict=True), strict=True) if column}
    return Block(name, "line", places, columns, mark, {canonical(column): column for column in names}, True)
