"""Reads Excel and LibreOffice workbooks, whose sheets are tables."""

import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from offbeat.data import headers
from offbeat.data.blocks import BadRowHook, Block, canonical_name
from offbeat.data.limits import check_expansion
from offbeat.errors import InputError, import_extra, notify

XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"
MAX_CELLS_PER_SHEET = 100_000_000
_WORKBOOK_MEMBERS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_SAMPLE_ROWS = 200
_ROWS_PER_BLOCK = 4096


@dataclass(frozen=True)
class _SheetTable:
    """A sheet's column names, and the rows below its header."""

    title: str
    names: list[str]
    rows: list[list[Any]]
    first_row_number: int


def is_workbook(archive: zipfile.ZipFile) -> bool:
    return not _WORKBOOK_MEMBERS.isdisjoint(archive.namelist())


def check_workbook_size(archive: zipfile.ZipFile, name: str) -> None:
    """Refuse a workbook that is too large. A sheet takes memory for every cell between its corners, even if empty."""
    members = archive.infolist()
    check_expansion(sum(member.compress_size for member in members), sum(member.file_size for member in members), name)
    for member in members:
        if not member.filename.startswith("xl/worksheets/"):
            continue
        with archive.open(member) as sheet:
            last_cell = re.search(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"', sheet.read(4096))
        if last_cell and _column_number(last_cell[1]) * int(last_cell[2]) > MAX_CELLS_PER_SHEET:
            raise InputError(
                f"{name} has a sheet that reaches to {(last_cell[1] + last_cell[2]).decode()}, and the limit is "
                f"{MAX_CELLS_PER_SHEET:,} cells. Delete the rows and columns beyond the table, or save it as CSV."
            )


def _column_number(letters: bytes) -> int:
    """A is 1, and AA is 27."""
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def read_workbook(file: IO[bytes], name: str, on_bad_row: BadRowHook) -> Iterator[Block]:
    """Read the largest visible sheet, and any others that have the same columns."""
    sheets = _read_visible_sheets(file, name)
    if not sheets:
        return
    largest_title = max(sheets, key=lambda title: sum(cell != "" for row in sheets[title] for cell in row))
    largest = _find_table(largest_title, sheets[largest_title], name)

    tables, skipped = [], []
    for title, rows in sheets.items():
        try:
            table = largest if title == largest_title else _find_table(title, rows, name)
        except InputError:
            table = None
        if table and set(map(canonical_name, table.names)) == set(map(canonical_name, largest.names)):
            tables.append(table)
        else:
            skipped.append(title)
    if len(sheets) > 1:
        about_skipped = f" Skipped, as their columns differ: {skipped!r:.200}." if skipped else ""
        notify(f"{name}: reading the sheets {[table.title for table in tables]!r:.200}.{about_skipped}")

    for table in tables:
        yield from _to_blocks(table, f"{name}, sheet {table.title!r}" if len(sheets) > 1 else name, on_bad_row)


def _read_visible_sheets(file: IO[bytes], name: str) -> dict[str, list[list[Any]]]:
    """The rows of each visible sheet that is not empty, by title."""
    calamine = import_extra("python_calamine", "data")
    try:
        book = calamine.CalamineWorkbook.from_filelike(file)
        sheets = {
            sheet.name: book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
            for sheet in book.sheets_metadata
            if sheet.visible == calamine.SheetVisibleEnum.Visible and sheet.typ == calamine.SheetTypeEnum.WorkSheet
        }
    except calamine.CalamineError as error:
        raise InputError(f"Cannot read {name} as a workbook ({error}). Save it again, with no password.") from error
    return {title: rows for title, rows in sheets.items() if any(cell != "" for row in rows for cell in row)}


def _find_table(title: str, rows: list[list[Any]], name: str) -> _SheetTable:
    top = next(index for index, row in enumerate(rows) if any(cell != "" for cell in row))
    sample = [[str(_to_json_value(cell)) for cell in row] for row in rows[top : top + _SAMPLE_ROWS]]
    index_in_sample = headers.find_header(sample).row_index
    header_index = top + index_in_sample
    where = f"{name}, sheet {title!r}, row {header_index + 1}"
    if headers.starts_with_data(sample[index_in_sample:]):
        raise headers.missing_header_error(where)

    names = headers.column_names(sample[index_in_sample], where)
    # A repeated header is blanked, so that rows keep their numbers.
    body = [[] if row == rows[header_index] else row for row in rows[header_index + 1 :]]
    return _SheetTable(title, names, body, first_row_number=header_index + 2)


def _to_blocks(table: _SheetTable, name: str, on_bad_row: BadRowHook) -> Iterator[Block]:
    width = len(table.names)
    for start in range(0, len(table.rows), _ROWS_PER_BLOCK):
        rows, row_numbers = [], []
        for row_number, row in enumerate(table.rows[start : start + _ROWS_PER_BLOCK], table.first_row_number + start):
            if any(str(cell).strip() for cell in row[width:]):
                problem = f"a cell lies beyond the {width} columns that the header names. Name its column, or clear it."
                on_bad_row(InputError(f"{name}, row {row_number}: {problem}"))
            elif any(str(cell).strip() for cell in row):
                rows.append(list(map(_to_json_value, row[:width])))
                row_numbers.append(row_number)
        if rows:
            columns, original_names = headers.rows_to_columns(table.names, rows)
            yield Block(name, "row", row_numbers, columns, original_names)


def _to_json_value(cell: Any) -> int | float | str:
    """The cell as JSON would hold it. A workbook keeps every number as a float, and has types for dates."""
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() else cell
    return cell if isinstance(cell, int | str) else str(cell)
