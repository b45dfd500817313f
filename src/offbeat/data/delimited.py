"""CSV and TSV as people and spreadsheets save them: any separator, decimal commas, titles, empty rows."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from offbeat.data import headers
from offbeat.data.blocks import BadRowHook, Block, Rules, canonical_name
from offbeat.data.headers import Header, filled_width, is_number
from offbeat.data.limits import LONGEST_DELIMITED_LINE, MOST_COLUMNS, check_columns
from offbeat.data.numbers import DecimalMarks, format_1_mark
from offbeat.data.quoting import Quotes
from offbeat.data.text import notify_of_cut_off_line
from offbeat.errors import InputError

_SEPARATORS = ("\t", ";", "|", ",")
_SAMPLE_LINES, _FEWEST_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 10, 16 << 20
_ROWS_A_BLOCK, _CELLS_A_BLOCK = 4096, 1 << 22


def read_delimited(batches: Iterator[list[bytes]], name: str, on_bad_row: BadRowHook, rules: Rules) -> Iterator[Block]:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 28))  # a cell may hold a whole list
    lines = _Lines(batches, name)
    stream = iter(lines)
    sample = _sample(stream)
    if not sample:
        return
    separator = max(_SEPARATORS, key=lambda candidate: _fit(sample, candidate))
    if not rules.is_format_1 and (top := _header_over_spaces(sample)) is not None:
        separator, stream = " ", map(_spaced, stream)
        sample = ["\n"] * top + [_spaced(sample[top].lstrip("#% \t")), *map(_spaced, sample[top + 1 :])]
    sample_rows = _split(sample, separator)
    if not sample_rows:
        raise InputError(f"{name} begins with a cell that is too long. Look for a quote that is never closed.")
    check_columns(max(map(len, sample_rows)), name)
    header = headers.find_header(sample_rows)
    reader = csv.reader(sample, delimiter=separator, skipinitialspace=True)
    header_row = next(itertools.islice(reader, header.index, None))
    header_end = reader.line_num
    if rules.is_format_1:
        rules = replace(rules, decimal_mark=format_1_mark(sample_rows[header.index + 1 :], separator))
    else:
        _check_header(header, sample_rows, sample[:header_end], separator, name)
    names = [""] * header.lacks_row_names + headers.column_names(header_row, f"{name}, line {header_end}")
    width, marks = len(names), DecimalMarks(separator)

    body = itertools.chain(sample[header_end:], stream)
    if rules.is_format_1:
        numbered = _rows_whatever_the_quotes(body, separator, header_end, name)
    else:
        quotes = Quotes(separator, max(width, len(header_row)), sample[header_end:])
        numbered = quotes.rows(body, header_end, name, on_bad_row)

    def block() -> Block:
        spelled = headers.named_columns(names, rows)
        columns = {canonical_name(column): cells for column, cells in spelled.items()}
        spellings = dict(zip(columns, spelled, strict=True))
        return Block(name, "line", places, columns, spellings, True, marks.of(columns), rules)

    first_name = "".join(header_row[:1])
    has_comments = (separator == " " or first_name.startswith("# ")) and not rules.is_format_1
    rows_a_block = min(_ROWS_A_BLOCK, _CELLS_A_BLOCK // max(1, width))
    rows: list[list[str]] = []
    places: list[int] = []
    for place, row in numbered:
        if len(row) != width or not row or not row[0] or row[0] == first_name:
            filled = filled_width(row)
            if not filled or row == header_row:  # an empty row, or files joined end to end
                continue
            if lines.is_cut_at(place) and len(row) < width:
                notify_of_cut_off_line(name, place)
                break
            if has_comments and row[0].startswith("#"):  # as numpy.savetxt writes a footer
                continue
            if filled > width or (separator == " " and filled < width):  # spaces do not show which cell is empty
                on_bad_row(_wrong_width(filled, width, f"{name}, line {place}"))
                continue
            row = row[:width] + [""] * (width - len(row))
        if len(rows) == rows_a_block:
            yield block()
            rows, places = [], []
        rows.append(row)
        places.append(place)
    if len(rows) > 1 and lines.is_cut_at(places[-1]) and _ends_mid_cell(rows[-1][-1], rows[-2][-1]):
        notify_of_cut_off_line(name, places.pop())
        rows.pop()
    if rows:
        yield block()


class _Lines:
    """Decoded lines, remembering whether the last one lacked its end."""

    def __init__(self, batches: Iterator[list[bytes]], name: str) -> None:
        self._batches, self._name, self._count, self._is_open_ended = batches, name, 0, False

    def __iter__(self) -> Iterator[str]:
        for batch in self._batches:
            if max(map(len, batch)) > MOST_COLUMNS:
                self._check_widths(batch)
            self._count, self._is_open_ended = self._count + len(batch), not batch[-1].endswith(b"\n")
            yield from map(bytes.decode, batch)

    def is_cut_at(self, line: int) -> bool:
        return self._is_open_ended and line == self._count

    def _check_widths(self, batch: list[bytes]) -> None:
        """Before a line is split. What follows a quote or a bracket may be a list in a cell."""
        for place, line in enumerate(batch, self._count + 1):
            end = min((at for opening in (b'"', b"[") if (at := line.find(opening)) >= 0), default=len(line))
            cells = 1 + max(line.count(separator.encode(), 0, end) for separator in _SEPARATORS)
            if cells > 2 * MOST_COLUMNS or place == 1:  # decimal commas are counted too
                check_columns(cells, f"{self._name}, line {place},")
            if len(line) > LONGEST_DELIMITED_LINE:
                raise InputError(
                    f"{self._name}, line {place}, is over {LONGEST_DELIMITED_LINE >> 20} MiB long, the limit for a "
                    "table of text. Save it with a row to a line, or as arrays in NPZ."
                )


def _sample(lines: Iterator[str]) -> list[str]:
    """Enough lines to show the dialect. They are split several times over, so long ones count for more."""
    sample, size = [], 0
    for line in lines:
        sample.append(line)
        size += len(line)
        if len(sample) >= _SAMPLE_LINES or (size > _SAMPLE_CHARACTERS and len(sample) >= _FEWEST_SAMPLE_LINES):
            break
    return sample


def _split(lines: list[str], separator: str) -> list[list[str]]:
    try:
        return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []


def _fit(lines: list[str], separator: str) -> int:
    """How many lines it splits into the same number of cells. A header's commas are no decimals, so ties
    go to the separators that are listed first."""
    if not any(separator in line for line in lines):
        return 0
    widths = Counter(len(row) for row in _split(lines, separator) if len(row) > 1)
    return max(widths.values(), default=0)


def _header_over_spaces(lines: list[str]) -> int | None:
    """Where the header is, if the table is mostly numbers with spaces between them. Prose has spaces too."""
    places = [place for place, line in enumerate(lines) if line.strip()]
    rows = [lines[place].split(maxsplit=20)[:20] for place in places]
    is_data = [len(row) > 1 and sum(is_number(cell.strip('"')) for cell in row) >= len(row) / 2 for row in rows]
    is_data = [flag and not row[0].startswith("#") for flag, row in zip(is_data, rows, strict=True)]
    if True not in is_data:
        return None
    # A title such as "Run 3 of 7" is followed by the header, and not by more numbers.
    first = next(
        (place for place in range(len(rows) - 1) if is_data[place] and is_data[place + 1]), is_data.index(True)
    )
    if sum(is_data) < 0.8 * sum(not row[0].startswith("#") for row in rows[first:]):
        return None
    header = lines[places[max(0, first - 1)]]
    if " " not in header.strip() or any(separator in header for separator in ";|,"):
        return None
    is_tabbed = "\t" in header and header.count("\t") - lines[places[first]].count("\t") in (0, -1)
    return None if is_tabbed or first > sum(is_data) + 5 else places[max(0, first - 1)]


def _spaced(line: str) -> str:
    return line.replace("\t", " ").strip(" \n") + "\n" * line.endswith("\n")


def _check_header(header: Header, rows: list[list[str]], lines: list[str], separator: str, name: str) -> None:
    """`lines` end with the header."""
    spanned = sum(cell.count("\n") for cell in rows[header.index])
    if spanned and not Quotes(separator, 0, []).is_well_formed("".join(lines[-1 - spanned :])):
        raise InputError(f"{name}: a quote in or above the header is never closed. Remove it.")
    if headers.reads_as_data(rows[header.index :]):
        raise headers.no_header(f"{name}, line {len(lines)}")


def _rows_whatever_the_quotes(
    lines: Iterator[str], separator: str, lines_before: int, name: str
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        yield from ((lines_before + reader.line_num, row) for row in reader)
    except csv.Error as error:
        raise InputError(f"{name}, line {lines_before + reader.line_num}: {error}.") from error


def _wrong_width(cells: int, width: int, where: str) -> InputError:
    fix = "Name every column, and quote cells that hold the separator" if cells > width else "Write NA for an empty one"
    return InputError(f"{where}: {cells} cells, but the header names {width} columns. {fix}.")


def _ends_mid_cell(cell: str, above: str) -> bool:
    """Many whole files lack a final newline, so only a cell that stops making sense counts as cut."""
    if above.rstrip().endswith("]"):
        return not cell.rstrip().endswith("]")
    return bool(is_number(above) and re.fullmatch(r"[-+]?|[-+]?[\d.,]+e[-+]?", cell.strip(), re.I))
