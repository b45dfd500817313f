"""Bytes to text, for files as editors and spreadsheets save them."""

# Left to choose among all encodings, the library misreads short Windows-1252 files.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def decode(content: bytes) -> str | None:
    """None if the bytes are no text in UTF-8, UTF-16 or Windows-1252."""
    import charset_normalizer

    match = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=1.0).best()
    return None if match is None else str(match)
