"""Excel's and LibreOffice's workbooks, whose sheets are tables."""

import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from offbeat.data import headers
from offbeat.data.blocks import BadRowHook, Block, canonical_name
from offbeat.data.limits import check_expansion
from offbeat.errors import InputError, import_extra, notify

OLD_SIGNATURE = b"\xd0\xcf\x11\xe0"
MOST_CELLS = 100_000_000
_TELLING_MEMBERS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_SAMPLE_ROWS, _ROWS_A_BLOCK = 200, 4096


@dataclass(frozen=True)
class _Table:
    title: str
    names: list[str]
    rows: list[list[Any]]
    first_place: int


def is_workbook(archive: zipfile.ZipFile) -> bool:
    return not _TELLING_MEMBERS.isdisjoint(archive.namelist())


def check_archive(archive: zipfile.ZipFile, name: str) -> None:
    """A sheet is read whole, with room for every cell between its corners, however few are filled."""
    members = archive.infolist()
    check_expansion(sum(member.compress_size for member in members), sum(member.file_size for member in members), name)
    for member in members:
        if member.filename.startswith("xl/worksheets/"):
            with archive.open(member) as sheet:
                corner = re.search(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"', sheet.read(4096))
            columns = sum((letter - 64) * 26**power for power, letter in enumerate(corner[1][::-1])) if corner else 0
            if corner and columns * int(corner[2]) > MOST_CELLS:
                raise InputError(
                    f"{name} has a sheet that reaches to {(corner[1] + corner[2]).decode()}, and the limit is "
                    f"{MOST_CELLS:,} cells. Delete the rows and columns beyond the table, or save it as CSV."
                )


def read_workbook(file: IO[bytes], name: str, on_bad_row: BadRowHook) -> Iterator[Block]:
    """The largest visible sheet, and any others that have the same columns."""
    sheets = _visible_sheets(file, name)
    if not sheets:
        return
    largest = max(sheets, key=lambda title: sum(cell != "" for row in sheets[title] for cell in row))
    main = _table(largest, sheets[largest], name)
    tables, skipped = [], []
    for title, rows in sheets.items():
        try:
            table = main if title == largest else _table(title, rows, name)
        except InputError:
            table = None
        if table and set(map(canonical_name, table.names)) == set(map(canonical_name, main.names)):
            tables.append(table)
        else:
            skipped.append(title)
    if len(sheets) > 1:
        others = f" Skipped, as their columns differ: {skipped!r:.200}." if skipped else ""
        notify(f"{name}: reading the sheets {[table.title for table in tables]!r:.200}.{others}")
    for table in tables:
        yield from _blocks(table, f"{name}, sheet {table.title!r}" if len(sheets) > 1 else name, on_bad_row)


def _visible_sheets(file: IO[bytes], name: str) -> dict[str, list[list[Any]]]:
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


def _table(title: str, rows: list[list[Any]], name: str) -> _Table:
    top = next(index for index, row in enumerate(rows) if any(cell != "" for cell in row))
    sample = [[str(_plain(cell)) for cell in row] for row in rows[top : top + _SAMPLE_ROWS]]
    index = headers.find_header(sample).index
    where = f"{name}, sheet {title!r}, row {top + index + 1}"
    if headers.reads_as_data(sample[index:]):
        raise headers.no_header(where)
    header = rows[top + index]
    # A repeated header is blanked, so that rows keep their numbers.
    body = [[] if row == header else row for row in rows[top + index + 1 :]]
    return _Table(title, headers.column_names(sample[index], where), body, top + index + 2)


def _blocks(table: _Table, name: str, on_bad_row: BadRowHook) -> Iterator[Block]:
    width = len(table.names)
    for start in range(0, len(table.rows), _ROWS_A_BLOCK):
        rows, places = [], []
        for place, row in enumerate(table.rows[start : start + _ROWS_A_BLOCK], table.first_place + start):
            if any(str(cell).strip() for cell in row[width:]):
                problem = f"a cell lies beyond the {width} columns that the header names. Name its column, or clear it."
                on_bad_row(InputError(f"{name}, row {place}: {problem}"))
            elif any(str(cell).strip() for cell in row):
                rows.append(list(map(_plain, row[:width])))
                places.append(place)
        if rows:
            spelled = headers.named_columns(table.names, rows)
            columns = {canonical_name(column): cells for column, cells in spelled.items()}
            yield Block(name, "row", places, columns, dict(zip(columns, spelled, strict=True)))


def _plain(cell: Any) -> Any:
    """As JSON would have it. A workbook keeps every number as a float, and has types for dates."""
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() else cell
    return cell if isinstance(cell, int | str) else str(cell)
