"""Streams a text file as batches of UTF-8 lines, whichever encoding and line endings it was saved with."""

import codecs
import gzip
import io
import itertools
from collections.abc import Iterator

from offbeat.decoding import detect_encoding
from offbeat.errors import InputError, notify

MAX_LINE_BYTES = 1 << 30
_BYTES_PER_BATCH = 1 << 18
_CODE_FENCE = b"```"

BufferedFile = io.BufferedReader | gzip.GzipFile
LineBatches = Iterator[list[bytes]]
"""Consecutive UTF-8 lines of a file. Each ends with a newline, except perhaps the file's last."""


def read_lines(file: BufferedFile, name: str) -> tuple[bytes, LineBatches]:
    """The file's first character that is not white space, and its lines."""
    batches = _blank_fence_and_comments(_split_into_batches(_read_chunks(file, name), name))
    peeked = []
    for batch in batches:
        peeked.append(batch)
        if first_line := next((line for line in batch if line.strip()), None):
            if b"\0" in first_line:
                raise _not_text_error(name)
            return first_line.lstrip()[:1], itertools.chain(peeked, batches)
    return b"", iter(())


def notify_of_cut_off_line(name: str, line_number: int) -> None:
    notify(f"{name}, line {line_number}: the last line is cut off, so it was skipped.")


def _read_chunks(file: BufferedFile, name: str) -> Iterator[bytes]:
    """The file's bytes, without a byte-order mark. UTF-16 is transcoded here, since its newlines are not one byte."""
    is_utf_16 = detect_encoding(file.peek(2)[:2]) == "utf_16"
    utf_16_decoder = codecs.getincrementaldecoder("utf_16")("replace")
    if file.peek(3).startswith(codecs.BOM_UTF8):
        file.read(3)
    try:
        while chunk := file.read1(_BYTES_PER_BATCH):
            yield utf_16_decoder.decode(chunk).encode() if is_utf_16 else chunk
    except EOFError:
        notify(f"{name} is a gzip file that was cut off. What comes before the cut is used.")


def _split_into_batches(chunks: Iterator[bytes], name: str) -> LineBatches:
    pending: list[bytes] = []
    pending_size = 0
    follows_carriage_return = False
    for chunk in chunks:
        ends_with_carriage_return = chunk.endswith(b"\r")
        if follows_carriage_return:  # a CRLF may straddle two chunks
            chunk = chunk.removeprefix(b"\n")
        follows_carriage_return = ends_with_carriage_return
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

        pending_size += len(chunk)
        if pending_size >= _BYTES_PER_BATCH and (end := chunk.rfind(b"\n") + 1):
            yield _utf_8_lines(b"".join([*pending, chunk[:end]]), name)
            pending, pending_size = [chunk[end:]], len(chunk) - end
        elif pending_size > MAX_LINE_BYTES:
            raise InputError(f"{name} has a line of over {MAX_LINE_BYTES >> 30} GiB. Save it with a row to a line.")
        else:
            pending.append(chunk)
    if pending_size:
        yield _utf_8_lines(b"".join(pending), name)


def _utf_8_lines(content: bytes, name: str) -> list[bytes]:
    """Split a batch into lines, in UTF-8. Each batch is examined, since a file's first accent may come late."""
    if content.isascii():
        return io.BytesIO(content).readlines()

    # A last line may be cut off in mid-character, so it has no say in the encoding of the whole lines.
    whole_lines, newline, last_line = content.rpartition(b"\n")
    encoding = detect_encoding(whole_lines)
    if encoding is None:
        raise _not_text_error(name)
    text = whole_lines.decode(encoding) + newline.decode()
    text += last_line.decode(detect_encoding(last_line) or encoding, "replace")
    return io.BytesIO(text.encode()).readlines()


def _not_text_error(name: str) -> InputError:
    return InputError(
        f"{name} is no table that offbeat reads. Use XLSX, NPZ or Parquet, or JSON Lines or CSV saved as UTF-8."
    )


def _blank_fence_and_comments(batches: LineBatches) -> LineBatches:
    """Blank a Markdown code fence around the file, and comments above JSON. Line numbers stay as they were."""
    batch = next(batches, None)
    if batch is None:
        return
    top = next((index for index, line in enumerate(batch) if line.strip()), 0)
    is_fenced = batch[top].startswith(_CODE_FENCE)
    if is_fenced:
        batch[top] = b"\n"

    body = next((index for index, line in enumerate(batch) if line.strip() and not line.startswith((b"#", b"//"))), 0)
    is_json = batch[body].lstrip().startswith((b"{", b"[{", b"[\n"))
    if is_json:  # above a CSV's rows, a comment may be the header
        batch[:body] = [b"\n"] * body

    if is_fenced:
        for next_batch in batches:
            yield batch
            batch = next_batch
        bottom = next((index for index in reversed(range(len(batch))) if batch[index].strip()), 0)
        if batch[bottom].strip() == _CODE_FENCE:
            batch[bottom] = b"\n"
    yield batch
    yield from batches
