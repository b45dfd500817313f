"""Bytes to text, for files as editors and spreadsheets save them."""

import math

# In order of preference. Left to choose among all encodings, the library misreads short Windows-1252 files, and its
# own ranking takes some valid UTF-8 for Windows-1252.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def detect_encoding(content: bytes) -> str | None:
    """The first of UTF-8, UTF-16 (with a byte-order mark) and Windows-1252 in which the bytes are valid, if any."""
    import charset_normalizer

    matches = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, steps=1, threshold=math.inf, preemptive_behaviour=False
    )
    return min((match.encoding for match in matches), key=_ENCODINGS.index, default=None)


def decode(content: bytes) -> str | None:
    """The text without its byte-order mark, or None if the bytes are not text in a supported encoding."""
    encoding = detect_encoding(content)
    return None if encoding is None else content.decode(encoding).removeprefix("\ufeff")
