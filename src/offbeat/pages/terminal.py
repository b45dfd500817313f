"""Plain text for a terminal."""

import io
from collections.abc import Sequence

# Wider than any table, so that rich never wraps or cuts a cell, whatever the terminal's size.
_UNLIMITED_SIZE = 1_000_000


def terminal_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """An indented table with aligned columns. Cells are shown whole and literally, with no markup or styles."""
    # Imported here, since most commands print no table.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    for row in (header, *rows):
        table.add_row(*(Text(escape_controls(cell)) for cell in row))

    output = io.StringIO()
    console = Console(
        file=output, width=_UNLIMITED_SIZE, height=_UNLIMITED_SIZE, color_system=None, force_jupyter=False
    )
    console.print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def escape_controls(text: str) -> str:
    """Spell out control characters, so that text from a file cannot drive the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
