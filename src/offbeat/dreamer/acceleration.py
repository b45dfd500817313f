"""Making an update fast: `torch.compile`, which a signal can interrupt, and flushing denormal numbers to zero."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import psutil
import torch

from offbeat.errors import notify

Function = TypeVar("Function", bound=Callable[..., Any])
Value = TypeVar("Value")
Interruptible = Callable[[Callable[[], None]], AbstractContextManager[None]]
"""Makes a context in which a signal first calls the given clean-up function, and then raises."""

_CPP_SUFFIXES = (".cpp", ".h", ".hpp")
_MAX_FENV_BYTES = 512


class Compiler:
    """Compiles the functions that an update is made of, and falls back to eager mode for good if that fails."""

    def __init__(self, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self._cache: dict[Any, Any] = {}

    def compiled(self, function: Function) -> Function:
        """The compiled form of `function`, or the function itself in eager mode."""
        if self.is_enabled and function not in self._cache:
            self._cache[function] = torch.compile(function, dynamic=False)
        return self._cache.get(function, function)

    def run(self, update: Callable[..., Value], *arguments: Any) -> Value:
        """Call `update`, and again eagerly if compiling fails. So it must change nothing until it has its gradients."""
        if self.is_enabled:
            from torch._dynamo.exc import TorchDynamoException

            try:
                # torch's limit is for the whole process, in which every run of another shape needs one more version.
                with torch._dynamo.config.patch(cache_size_limit=256):
                    return update(*arguments)
            except TorchDynamoException as error:
                reason = str(error).strip().splitlines()[0].rstrip(".")
                notify(f"torch.compile does not work here ({reason:.200}), so the updates run eagerly, and slower.")
                self.is_enabled = False
                self._cache.clear()
        return update(*arguments)

    def warm_up(self, dry_run: Callable[[], object], interruptible: Interruptible) -> None:
        """Trigger compilation by calling `dry_run`. It must change nothing, since a signal may cut it short."""
        notify(
            "Compiling Dreamer's update, which can take a few minutes the first time. Ctrl-C saves and stops; "
            "--no-compile starts at once, but its updates are slower."
        )
        end_builds = functools.partial(_end_cpp_builds, spared=psutil.Process().children())

        def interruptible_dry_run() -> None:
            try:
                with interruptible(end_builds):
                    dry_run()
            except (KeyboardInterrupt, SystemExit):
                _drop_queued_builds()
                end_builds()
                # If Ctrl-C came inside one of torch's `exec` calls, Python would die of SIGINT at exit, however the
                # exception was handled, unless another such call ends normally.
                exec("")
                raise

        self.run(interruptible_dry_run)


def _end_cpp_builds(spared: list[psutil.Process]) -> None:
    """End the C++ compilers that this process has started. At exit, Python would wait for some and orphan others."""
    for driver in set(psutil.Process().children()).difference(spared):
        with contextlib.suppress(psutil.Error):
            if not any(word.endswith(_CPP_SUFFIXES) for word in driver.cmdline()):
                continue
            driver.suspend()  # or it might start its next stage meanwhile
            for stage in driver.children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    stage.kill()
            # On SIGTERM it deletes its half-written output, which torch's cache would mistake for a finished one.
            driver.terminate()
            driver.resume()
            driver.wait(timeout=2)


def _drop_queued_builds() -> None:
    """Cancel torch's queued builds, and forget those that failed, so that this process can compile again."""
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import CppCodeCache, CppPythonBindingsCodeCache

    if AsyncCompile.pool.cache_info().currsize:
        AsyncCompile.pool().shutdown(wait=False, cancel_futures=True)
        AsyncCompile.pool.cache_clear()
    CppCodeCache.cache_clear()
    CppPythonBindingsCodeCache.cache_clear()


@contextlib.contextmanager
def flush_denormals() -> Iterator[None]:
    """Treat denormal numbers as 0 inside the block.

    The outer bins of a two-hot softmax are denormal, which slows some processors a hundredfold.
    """
    was_flushing = (torch.tensor(1e-30) * 1e-10).item() == 0
    _set_flushing(True)
    try:
        yield
    finally:
        _set_flushing(was_flushing)


def _set_flushing(is_enabled: bool) -> None:
    torch.set_flush_denormal(is_enabled)

    # torch sets only the calling thread, so each thread of its OpenMP pool copies that one's floating-point settings.
    threads = torch.get_num_threads()
    if threads > 1 and (runtime := _openmp_runtime()) is not None:
        float_settings = ctypes.create_string_buffer(_MAX_FENV_BYTES)
        runtime.fegetenv(float_settings)
        runtime.GOMP_parallel(runtime.fesetenv, float_settings, threads, 0)


@functools.cache
def _openmp_runtime() -> ctypes.CDLL | None:
    """The libraries that torch is linked to, if they have GNU's OpenMP interface, as LLVM's and Intel's also do."""
    if os.name != "posix":
        return None
    libraries = ctypes.CDLL(torch._C.__file__)
    has_interface = all(hasattr(libraries, name) for name in ("GOMP_parallel", "fegetenv", "fesetenv"))
    return libraries if has_interface else None
