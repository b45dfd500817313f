"""What the learner asks of the machine: a compiler if there is one, memory, and torch's global switches."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from offbeat.errors import notify

Function = TypeVar("Function", bound=Callable[..., Any])
Value = TypeVar("Value")

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class Compiler:
    """Hands out compiled functions until compiling fails, and plain ones from then on."""

    def __init__(self, is_on: bool) -> None:
        self._is_on, self._compiled = is_on, dict[Any, Any]()

    def __call__(self, function: Function) -> Function:
        if self._is_on and function not in self._compiled:
            self._compiled[function] = torch.compile(function, dynamic=False)
        return self._compiled.get(function, function)

    def run(self, update: Callable[..., Value], *arguments: Any) -> Value:
        """`update` uses this compiler, and changes nothing until it has its gradients."""
        if self._is_on:
            from torch._dynamo.exc import TorchDynamoException

            try:
                # torch's limit is for the whole process, in which every run of another shape needs a version more.
                with torch._dynamo.config.patch(cache_size_limit=256):
                    return update(*arguments)
            except TorchDynamoException as error:
                reason = str(error).strip().splitlines()[0].rstrip(".")
                notify(f"torch.compile does not work here ({reason:.200}), so the updates run eagerly, and slower.")
                self._is_on, self._compiled = False, {}
        return update(*arguments)


@contextlib.contextmanager
def flushed_denormals() -> Iterator[None]:
    """The far bins of a two-hot softmax are denormal, which slows some processors a hundredfold."""
    was_flushing = (torch.tensor(1e-30) * 1e-10).item() == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


def keep_freed_memory() -> None:
    """glibc hands large blocks back at once, and every update would then fault the same pages in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def memory_bytes() -> float:
    """The machine's, or its container's if that is less. Infinite where neither can be found."""
    limits = [float("inf")]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for name in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limits)
