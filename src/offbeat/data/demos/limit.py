"""The limit on the size of demonstrations, which are held in memory."""

from offbeat.errors import InputError, memory_explained

MAX_DATASET_BYTES = 4 << 30
_DATASET_ADVICE = "Use part of the data, or clone it in stages with --init."

within_memory = memory_explained(InputError, f"The demonstrations do not fit in memory. {_DATASET_ADVICE}")


def check_size(size_in_bytes: float, subject: str) -> None:
    """Refuse demonstrations that are too large to hold in memory. `subject` begins the message."""
    if size_in_bytes > MAX_DATASET_BYTES:
        raise InputError(
            f"{subject} would take {size_in_bytes / 2**30:,.1f} GiB, and the limit for demonstrations is "
            f"{MAX_DATASET_BYTES / 2**30:g} GiB. {_DATASET_ADVICE}"
        )
