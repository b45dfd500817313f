"""Proximal policy optimisation."""

from typing import TYPE_CHECKING

from offbeat.lazy import lazy_names

if TYPE_CHECKING:
    from offbeat.ppo.advantages import gae, vtrace
else:
    __getattr__, __dir__ = lazy_names(__name__, gae="advantages", vtrace="advantages")

__all__ = ["gae", "vtrace"]
