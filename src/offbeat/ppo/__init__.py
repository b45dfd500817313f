"""Proximal policy optimisation."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from offbeat.ppo.advantages import gae
else:

    def __getattr__(name: str) -> Any:
        # Lazy, because `offbeat --help` reads this package's config and should not wait for NumPy.
        if name != "gae":
            raise AttributeError(f"module 'offbeat.ppo' has no attribute {name!r}")
        from offbeat.ppo.advantages import gae

        return gae


__all__ = ["gae"]
