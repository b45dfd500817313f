"""Public names that resolve on first use, so that a program, and `--help`, import only what they need."""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def lazy_names(package: str, **homes: str | None) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. Each name has its submodule, or None if it is one."""

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes[name] or name}")
        return module if homes[name] is None else getattr(module, name)

    return get, lambda: list(sys.modules[package].__all__)
