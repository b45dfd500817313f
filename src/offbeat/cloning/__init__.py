"""Weighted behaviour cloning."""

from typing import TYPE_CHECKING

from offbeat.lazy import lazy_names

if TYPE_CHECKING:
    from offbeat.cloning.epoch import train_epoch
else:
    __getattr__, __dir__ = lazy_names(__name__, train_epoch="epoch")

__all__ = ["train_epoch"]
