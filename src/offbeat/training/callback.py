"""The user's callback, and what it may do with a run that is under way."""

import inspect
import numbers
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from offbeat.envs.calls import EnvCall
from offbeat.errors import InputError
from offbeat.runs.metrics import Metrics
from offbeat.training.trainer import Trainer


class LiveRun:
    """A callback's second argument."""

    def __init__(self, trainer: Trainer, path: Path, row: Metrics) -> None:
        self._trainer, self._row = trainer, row
        self.path = path

    @property
    def policy(self) -> Any:
        """The current policy, as `offbeat.load` would give it."""
        return self._method("policy", "policy to act with")()

    def get_attr(self, name: str) -> list[Any]:
        """The attribute of each copy of the training environment."""
        return self._call_envs(EnvCall("get", name))

    def set_attr(self, name: str, value: Any) -> None:
        """Set an existing attribute in every copy of the training environment."""
        self._call_envs(EnvCall("set", name, (value,)))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every copy of the training environment, and return the results."""
        return self._call_envs(EnvCall("call", name, args, kwargs))

    def log(self, name: str, value: float) -> None:
        """Add a number to this row of metrics, as `user/NAME`. The report plots it."""
        if not isinstance(value, numbers.Real | np.bool_):
            raise InputError(f"The metric {name!r} is {value!r:.80}, but must be a number.")
        self._row[f"user/{name}"] = float(value)

    def _call_envs(self, call: EnvCall) -> list[Any]:
        return self._method("call_envs", "training environments")(call)

    def _method(self, name: str, noun: str) -> Callable[..., Any]:
        if not hasattr(self._trainer, name):
            raise InputError(f"This kind of run has no {noun} while it trains. Those of `train` and `dream` have.")
        return getattr(self._trainer, name)


Callback = Callable[[Metrics], object] | Callable[[Metrics, LiveRun], object]
"""Gets each row of metrics. Returning False saves and stops."""


def takes_run(callback: Callback) -> bool:
    """Whether it needs a second positional argument."""
    try:
        inspect.signature(callback).bind(None)
    except TypeError:
        return True
    except ValueError:  # compiled, with no signature
        pass
    return False


def asks_to_stop(answer: object) -> bool:
    """A callback that returns nothing, or 0, has not asked to stop."""
    return answer is False or answer is np.False_
