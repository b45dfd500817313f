"""Numba's cache on disk, made so that no fault in it can stop a run."""

import contextlib
from typing import Any

from numba.core.caching import FunctionCache


class DispensableCache(FunctionCache):  # type: ignore[misc]
    """A file that a crash or a full disk cut short is compiled again, and one that cannot be written is skipped."""

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # a damaged pickle can raise anything
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):  # it reads the index first, which may be damaged and read-only
            super().save_overload(signature, compiled)
