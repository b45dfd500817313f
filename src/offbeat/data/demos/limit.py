"""Demonstrations are held in memory, so their size is bounded."""

from offbeat.errors import InputError, memory_explained

LARGEST_BYTES = 4 << 30
_ADVICE = "Use part of the data, or clone it in stages with --init."

within_memory = memory_explained(InputError, f"The demonstrations do not fit in memory. {_ADVICE}")


def check_size(size: float, what: str) -> None:
    if size > LARGEST_BYTES:
        raise InputError(
            f"{what} would take {size / 2**30:,.1f} GiB, and the limit for demonstrations is "
            f"{LARGEST_BYTES / 2**30:g} GiB. {_ADVICE}"
        )
