"""Reinforcement learning that is fast on a plain CPU. See docs/api.md."""

import importlib
from typing import TYPE_CHECKING, Any

from offbeat.errors import InputError, RunError
from offbeat.version import __version__

if TYPE_CHECKING:
    from offbeat import ppo
    from offbeat.commands.evaluation import evaluate
    from offbeat.commands.loading import load
    from offbeat.commands.reporting import report
    from offbeat.commands.resuming import resume
    from offbeat.ppo.training import train

__all__ = ["InputError", "RunError", "__version__", "evaluate", "load", "ppo", "report", "resume", "train"]

# Names resolve on first use, so that a program pays only for the libraries that it needs.
_PACKAGES = {"ppo"}
_FUNCTIONS = {
    "evaluate": "commands.evaluation",
    "load": "commands.loading",
    "report": "commands.reporting",
    "resume": "commands.resuming",
    "train": "ppo.training",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _PACKAGES:
            return importlib.import_module(f"offbeat.{name}")
        if name in _FUNCTIONS:
            return getattr(importlib.import_module(f"offbeat.{_FUNCTIONS[name]}"), name)
        raise AttributeError(f"module 'offbeat' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
