"""A text file as batches of UTF-8 lines, whichever encoding and line ends it was saved with."""

import codecs
import io
import itertools
import json
from collections.abc import Iterator
from typing import Any

from offbeat.errors import InputError, notify

_BYTES_A_BATCH = 1 << 18
LONGEST_LINE = 1 << 30
_FENCE = b"```"


def lines_of(file: Any, name: str) -> tuple[bytes, Iterator[list[bytes]]]:
    """The first character that is not white space, and the lines. Only a last one can lack its newline."""
    batches = _unwrapped(_batches(_pieces(file, name), name))
    seen = []
    for batch in batches:
        seen.append(batch)
        if first := next((line for line in batch if line.strip()), None):
            if b"\0" in first:
                raise InputError(f"{name} is no table that offbeat reads. Use JSON Lines, CSV, XLSX, NPZ or Parquet.")
            return first.lstrip()[:1], itertools.chain(seen, batches)
    return b"", iter(())


def decoded(line: bytes | bytearray) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("cp1252", errors="replace")


def skip_cut_off(name: str, line: int) -> None:
    notify(f"{name}, line {line}: the last line is cut off, so it was skipped.")


def _unwrapped(batches: Iterator[list[bytes]]) -> Iterator[list[bytes]]:
    """Blanks a code fence around the file, and comments above JSON. Line numbers stay as they were."""
    batch = next(batches, None)
    if batch is None:
        return
    top = next((index for index, line in enumerate(batch) if line.strip()), 0)
    if is_fenced := batch[top].startswith(_FENCE):
        batch[top] = b"\n"
    body = next((index for index, line in enumerate(batch) if line.strip() and not line.startswith((b"#", b"//"))), 0)
    # Above a CSV's rows, such a line may be the header.
    if batch[body].lstrip().startswith((b"{", b"[{", b"[\n")):
        batch[:body] = [b"\n"] * body
    if is_fenced:
        for following in batches:
            yield batch
            batch = following
        bottom = next((index for index in reversed(range(len(batch))) if batch[index].strip()), 0)
        if batch[bottom].strip() == _FENCE:
            batch[bottom] = b"\n"
    yield batch
    yield from batches


def _pieces(file: Any, name: str) -> Iterator[bytes]:
    encoding = json.detect_encoding(file.peek(4)[:4])
    if encoding == "utf-8-sig":
        file.read(3)
    decoder = None if encoding.startswith("utf-8") else codecs.getincrementaldecoder(encoding)("replace")
    try:
        while piece := file.read1(_BYTES_A_BATCH):
            yield decoder.decode(piece).encode() if decoder else piece
    except EOFError:
        notify(f"{name} is a gzip file that was cut off. What comes before the cut is used.")


def _batches(pieces: Iterator[bytes], name: str) -> Iterator[list[bytes]]:
    pending: list[bytes] = []
    size, after_return = 0, False
    for piece in pieces:
        piece, after_return = piece.removeprefix(b"\n" if after_return else b""), piece.endswith(b"\r")
        if b"\r" in piece:
            piece = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        size += len(piece)
        if size >= _BYTES_A_BATCH and (end := piece.rfind(b"\n") + 1):
            yield io.BytesIO(b"".join([*pending, piece[:end]])).readlines()
            pending, size = [piece[end:]], len(piece) - end
        elif size > LONGEST_LINE:
            raise InputError(f"{name} has a line of over {LONGEST_LINE >> 30} GiB. Save it with a row to a line.")
        else:
            pending.append(piece)
    if size:
        yield io.BytesIO(b"".join(pending)).readlines()
