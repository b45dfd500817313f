"""Columns of text: categories such as `rising` and `falling`, and free text, from which nothing can be learned."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from offbeat.data.blocks import Block
from offbeat.data.numbers import MISSING_VALUES, parse_number
from offbeat.errors import InputError

MAX_CATEGORIES = 1000
_SAMPLE_ROWS = 4096
_MIN_DISTINCT_FREE_TEXTS = 20
_NOT_A_VALUE = MISSING_VALUES | {"nan"}
_BOOLEANS = {"true", "false", "yes", "no"}
_DATE_OR_TIME = re.compile(r"(\d{1,4}[-/.]){2}\d{1,4}([ T].*)?|\d\d?:\d\d(:[\d.]+)?( ?[ap]m)?", re.IGNORECASE)
# Such as "$3.50", "12 kg", "1 1" and "[1, oops]", which are numbers to be mended rather than categories.
_MISWRITTEN_NUMBER = re.compile(r"\W{0,3}\d[\d.,' ]*([eE][-+]?\d+)?\s*\D{0,8}|[\[({].*", re.DOTALL)


def holds_words(block: Block, name: str) -> bool:
    """Whether the column's cells are mostly words. In a column of numbers, a few words are bad rows instead."""
    counts = _count_texts(block, name)
    others = Counter({text: count for text, count in counts.items() if text.lower() not in _BOOLEANS})
    return others.total() > 0.1 * counts.total() and _are_mostly(_is_word, others)


def is_free_text(block: Block, name: str) -> bool:
    """Whether it holds dates, or words that seldom repeat, as identifiers, paths and prose do."""
    counts = _count_texts(block, name)
    seldom_repeats = len(counts) >= max(_MIN_DISTINCT_FREE_TEXTS, counts.total() / 2)
    return _are_mostly(_DATE_OR_TIME.fullmatch, counts) or (seldom_repeats and holds_words(block, name))


def encode(block: Block, name: str, vocabulary: dict[str, int]) -> np.ndarray:
    """Each cell's index in `vocabulary`, which gains any new word. An empty cell is NaN."""
    cells = block.columns[name]
    cells = cells.ravel().tolist() if isinstance(cells, np.ndarray) and cells.size == len(cells) else cells
    try:
        distinct = dict.fromkeys(cells)
    except TypeError:
        row = next(row for row, cell in enumerate(cells) if isinstance(cell, list | dict | np.ndarray))
        raise block.error_at(row, f"column {block.original_name(name)!r} is no word, as in other rows.") from None
    indices = {
        cell: vocabulary.setdefault(word, len(vocabulary)) if (word := _text(cell)) else np.nan for cell in distinct
    }
    if len(vocabulary) > MAX_CATEGORIES:
        raise InputError(
            f"{block.file}: column {block.original_name(name)!r} has over {MAX_CATEGORIES:,} different words, the "
            "limit for a category. Merge the rare ones, or leave the column out with --obs."
        )
    return np.fromiter(map(indices.__getitem__, cells), np.float64, len(cells))


def _text(cell: Any) -> str:
    if cell is None or cell != cell:
        return ""
    return (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()


def _count_texts(block: Block, name: str) -> Counter[str]:
    """Counts the first cells that are not missing, unless they are numbers, lists or objects."""
    cells = block.columns[name][:_SAMPLE_ROWS]
    if block.holds_lists(name) or (isinstance(cells, np.ndarray) and cells.dtype.kind not in "OUS"):
        return Counter()
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        list(map(float, cells))
        return Counter()
    texts = (_text(cell) for cell in cells if not isinstance(cell, list | dict | np.ndarray))
    return Counter(text for text in texts if text.lower() not in _NOT_A_VALUE)


def _are_mostly(test: Callable[[str], object], counts: Counter[str]) -> bool:
    return sum(count for text, count in counts.items() if test(text)) > counts.total() / 2


def _is_word(text: str) -> bool:
    with contextlib.suppress(ValueError):
        parse_number(text, ".")
        return False
    return not _MISWRITTEN_NUMBER.fullmatch(text)
