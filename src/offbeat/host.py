"""This machine's cores and memory."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator
from pathlib import Path

SINGLE_THREADED = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
"""The variables for a child process that shares the cores with others."""
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def shorten_thread_spinning() -> None:
    """Have torch's idle threads sleep after tens of microseconds, rather than after milliseconds.

    Where other jobs hold the cores, a spinning thread keeps the one that it waits for from running, and every small
    operation then takes a scheduler's time slice. OpenMP reads this when torch is first imported.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


@contextlib.contextmanager
def without_preempting() -> Iterator[None]:
    """Threads that start inside the block will never take a core from a running one when they wake.

    gloo's network thread otherwise interrupts the very thread that holds its lock, and then spins for a whole time
    slice. With a core for each rank, that makes every exchange several times slower.
    """
    if not hasattr(os, "SCHED_BATCH") or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back at once, which makes every update fault the same pages in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def allow_another_open_file() -> None:
    """Raise the soft limit on open files, which is often as low as 1,024, if the hard limit leaves room."""
    with contextlib.suppress(ImportError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft != resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft + 1, hard))


def memory_bytes() -> float:
    """The machine's memory, or its container's if that is less. Infinite where neither can be found."""
    limits = [float("inf")]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for name in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limits)
