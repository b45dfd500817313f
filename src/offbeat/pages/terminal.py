"""Tables for a terminal."""

from collections.abc import Sequence


def terminal_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = [[escape_controls(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def escape_controls(text: str) -> str:
    """Control characters are spelled out, so that text from a file cannot drive the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
