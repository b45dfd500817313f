"""Two threads that share the phases of one compiled loop, without going back to Python between them.

Each phase has two tasks, and begins when both of the last one's are done. A thread takes its own task, and then the
other if that is still unclaimed. So the result never depends on the threads, and a busy or missing core only slows it.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import scipy.linalg.cython_blas  # noqa: F401 (the kernels' BLAS, loaded now so that its threads can be limited)
from numba import types
from numba.extending import intrinsic
from threadpoolctl import threadpool_limits

from offbeat.host import usable_cores
from offbeat.policies.kernels import ZERO, subkernel

# `progress` has a counter for each task of a phase, on a cache line of its own. It is 2 * phase while that task is
# unclaimed, and one more while it runs.
_STRIDE = 16
_SPINS_BEFORE_YIELDING = 4096
_yield_core = types.ExternalFunction("SwitchToThread" if os.name == "nt" else "sched_yield", types.int32())


class Team:
    """Runs a kernel `function(progress, thread, ...)` on this thread and, given a second core, on another."""

    def __init__(self) -> None:
        self._helper = ThreadPoolExecutor(1, "offbeat-update") if usable_cores() > 1 else None
        # Products this small are slower when split, and their sums would depend on the number of cores.
        self._blas_limit = threadpool_limits(1, user_api="blas")

    def run(self, function: Callable[..., None], *arguments: Any) -> None:
        progress = np.zeros(2 * _STRIDE, np.int64)
        helping = None if self._helper is None else self._helper.submit(function, progress, 1, *arguments)
        function(progress, 0, *arguments)
        if helping is not None:
            helping.result()

    def close(self) -> None:
        if self._helper is not None:
            self._helper.shutdown()
        self._blas_limit.restore_original_limits()


@subkernel
def claim_task(progress: np.ndarray, thread: int, n_phases: int) -> tuple[int, int]:
    """Wait for a task, and return its phase and its number, 0 or 1. The phase is `n_phases` once all are done."""
    spins = 0
    while True:
        phase = min(_load(progress, ZERO), _load(progress, ZERO + _STRIDE)) // 2
        if phase == n_phases:
            return phase, ZERO
        for task in (thread, 1 - thread):
            if _load(progress, task * _STRIDE) == 2 * phase and _increment_if(progress, task * _STRIDE, 2 * phase):
                return phase, task
        spins += 1
        if spins % _SPINS_BEFORE_YIELDING == 0:  # the other thread may be waiting for this very core
            _yield_core()


@subkernel
def finish_task(progress: np.ndarray, phase: int, task: int) -> None:
    _increment_if(progress, task * _STRIDE, 2 * phase + 1)


@subkernel
def half_of(count: int, task: int) -> tuple[int, int]:
    """The start and the stop of a task's half of `range(count)`."""
    return task * count // 2, (task + 1) * count // 2


def _element_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])


@intrinsic  # type: ignore[untyped-decorator]
def _load(_typing_context: Any, array: Any, index: Any) -> Any:
    """`array[index]`, atomically. What a thread wrote before it changed that element is then visible."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_element_pointer(context, builder, signature, arguments), "acquire", 8)

    return types.int64(array, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _increment_if(_typing_context: Any, array: Any, index: Any, expected: Any) -> Any:
    """Add 1 to `array[index]` if it is `expected`, atomically, and return whether it was."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, old = _element_pointer(context, builder, signature, arguments), arguments[2]
        return builder.extract_value(builder.cmpxchg(pointer, old, builder.add(old, old.type(1)), "seq_cst"), 1)

    return types.boolean(array, types.int64, types.int64), generate
