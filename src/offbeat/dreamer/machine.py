"""What the learner asks of the machine: a compiler if there is one, and torch's global switches."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from offbeat.errors import notify

Function = TypeVar("Function", bound=Callable[..., Any])
Value = TypeVar("Value")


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
