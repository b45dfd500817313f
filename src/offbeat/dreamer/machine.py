"""What the learner asks of the machine: a compiler if there is one, and torch's global switches."""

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
"""Gives a context in which a signal calls the given function, and then raises."""

_CPP_SUFFIXES = (".cpp", ".h", ".hpp")
_MOST_FENV_BYTES = 512


class Compiler:
    """Hands out compiled functions until compiling fails, and plain ones from then on."""

    def __init__(self, is_on: bool) -> None:
        self.is_on, self._compiled = is_on, dict[Any, Any]()

    def __call__(self, function: Function) -> Function:
        if self.is_on and function not in self._compiled:
            self._compiled[function] = torch.compile(function, dynamic=False)
        return self._compiled.get(function, function)

    def run(self, update: Callable[..., Value], *arguments: Any) -> Value:
        """`update` uses this compiler, and changes nothing until it has its gradients."""
        if self.is_on:
            from torch._dynamo.exc import TorchDynamoException

            try:
                # torch's limit is for the whole process, in which every run of another shape needs a version more.
                with torch._dynamo.config.patch(cache_size_limit=256):
                    return update(*arguments)
            except TorchDynamoException as error:
                reason = str(error).strip().splitlines()[0].rstrip(".")
                notify(f"torch.compile does not work here ({reason:.200}), so the updates run eagerly, and slower.")
                self.is_on, self._compiled = False, {}
        return update(*arguments)

    def compile(self, trial: Callable[[], object], interruptible: Interruptible) -> None:
        """Call `trial`, which uses this compiler and changes nothing, so that a signal can cut it short."""
        notify(
            "Compiling Dreamer's update, which can take a few minutes the first time. Ctrl-C saves and stops; "
            "--no-compile starts at once, but its updates are slower."
        )
        end_builds = functools.partial(_end_cpp_builds, spared=psutil.Process().children())

        def interruptible_trial() -> None:
            try:
                with interruptible(end_builds):
                    trial()
            except (KeyboardInterrupt, SystemExit):
                _drop_queued_builds()
                end_builds()
                # If Ctrl-C came inside one of torch's `exec` calls, Python would die of SIGINT at exit, however the
                # exception was handled, unless another such call ends normally.
                exec("")
                raise

        self.run(interruptible_trial)


def _end_cpp_builds(spared: list[psutil.Process]) -> None:
    """End the C++ compilers that this process has started. Python would wait for some at exit, and orphan others."""
    for driver in set(psutil.Process().children()).difference(spared):
        with contextlib.suppress(psutil.Error):
            if not any(word.endswith(_CPP_SUFFIXES) for word in driver.cmdline()):
                continue
            driver.suspend()  # or it might start its next stage meanwhile
            for stage in driver.children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    stage.kill()
            # On SIGTERM it deletes its half-written output, which torch's cache would take for a whole one.
            driver.terminate()
            driver.resume()
            driver.wait(timeout=2)


def _drop_queued_builds() -> None:
    """Also forget the builds that failed, so that this process can compile again."""
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import CppCodeCache, CppPythonBindingsCodeCache

    if AsyncCompile.pool.cache_info().currsize:
        AsyncCompile.pool().shutdown(wait=False, cancel_futures=True)
        AsyncCompile.pool.cache_clear()
    CppCodeCache.cache_clear()
    CppPythonBindingsCodeCache.cache_clear()


@contextlib.contextmanager
def flushed_denormals() -> Iterator[None]:
    """The far bins of a two-hot softmax are denormal, which slows some processors a hundredfold."""
    was_flushing = (torch.tensor(1e-30) * 1e-10).item() == 0
    _set_flushing(True)
    try:
        yield
    finally:
        _set_flushing(was_flushing)


def _set_flushing(is_on: bool) -> None:
    """torch sets only the calling thread, so each thread of its OpenMP pool then copies that one's settings."""
    torch.set_flush_denormal(is_on)
    threads = torch.get_num_threads()
    if threads > 1 and (runtime := _openmp_runtime()) is not None:
        float_settings = ctypes.create_string_buffer(_MOST_FENV_BYTES)
        runtime.fegetenv(float_settings)
        runtime.GOMP_parallel(runtime.fesetenv, float_settings, threads, 0)


@functools.cache
def _openmp_runtime() -> ctypes.CDLL | None:
    """The libraries that torch is linked to, if they have GNU's OpenMP interface, as LLVM's and Intel's also do."""
    if os.name != "posix":
        return None
    libraries = ctypes.CDLL(torch._C.__file__)
    return libraries if all(hasattr(libraries, name) for name in ("GOMP_parallel", "fegetenv", "fesetenv")) else None
