"""Tables of prompts that come through Hugging Face's `datasets` library."""

import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offbeat.data.tables import PLAIN_TEXT_SUFFIXES, TABLE_SUFFIXES
from offbeat.envs.arrays import is_instance_of
from offbeat.errors import InputError, import_extra

MAX_STREAMED_ROWS = 1_000_000
_HUB_NAME = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(:(?P<subset>[\w.-]+))?")


def is_dataset_name(source: Any) -> bool:
    """Whether it has the form `owner/name` or `owner/name:subset`, and is not meant as a file's path."""
    match = isinstance(source, str) and _HUB_NAME.fullmatch(source)
    is_file_name = match and source.lower().endswith((*TABLE_SUFFIXES, *PLAIN_TEXT_SUFFIXES, ".gz"))
    return bool(match and not is_file_name and not Path(match["owner"]).exists())


def load_dataset(name: str) -> Any:
    """Every split of a dataset on the Hub."""
    repository, _, subset = name.partition(":")
    library = import_extra("datasets", "datasets")
    try:
        return library.load_dataset(repository, subset or None)
    except Exception as error:  # each HTTP client and file format has its own
        reason = " ".join(str(error).split()).rstrip(".")
        raise InputError(
            f"{name} is no file, and cannot be loaded as a dataset on the Hugging Face Hub ({reason:.300}). "
            "A subset is named as in openai/gsm8k:main."
        ) from error


def as_rows(source: Any, name: str, *, is_held_out: bool = False) -> Any:
    """A mapping of splits or a stream as a list of rows. Any other source is returned unchanged.

    The `train` split is trained on, and the `validation` split, if there is one, is held out. Of a dataset that
    `is_held_out` as a whole, the `validation` split is used, or else `test`, or else `train`.
    """
    if is_instance_of(source, "datasets", "IterableDataset"):
        rows = list(itertools.islice(source, MAX_STREAMED_ROWS + 1))
        if len(rows) > MAX_STREAMED_ROWS:
            raise InputError(f"{name} is a stream of over {MAX_STREAMED_ROWS:,} rows. Give a part, with its take().")
        return rows
    if not isinstance(source, Mapping):
        return source
    if is_held_out and (splits := [split for split in ("validation", "test") if split in source]):
        return as_rows(source[splits[0]], name)
    if "train" not in source:
        raise InputError(
            f"{name} has {', '.join(map(repr, source)):.200}, but no split 'train'. In Python, give one split, or a "
            "list of rows."
        )
    splits = [split for split in ("train", "validation") if split in source]
    if len(splits) == 1:
        return as_rows(source["train"], name)
    return [{**row, "split": split} for split in splits for row in as_rows(source[split], name)]
