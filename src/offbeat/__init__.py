"""Reinforcement learning that is fast on a plain CPU. See docs/api.md."""

from typing import TYPE_CHECKING

from offbeat.errors import InputError, RunError
from offbeat.host import shorten_thread_spinning
from offbeat.lazy import lazy_names
from offbeat.version import __version__

if TYPE_CHECKING:
    from offbeat import cloning, dreamer, mismatch, ppo
    from offbeat.auditing.recorder import Recorder
    from offbeat.commands.auditing import audit
    from offbeat.commands.cloning import clone
    from offbeat.commands.evaluation import evaluate
    from offbeat.commands.exporting import export
    from offbeat.commands.loading import load
    from offbeat.commands.recording import record
    from offbeat.commands.reporting import report
    from offbeat.commands.resuming import resume
    from offbeat.dreamer.training import dream
    from offbeat.language.tuning import tune
    from offbeat.ppo.training import train

__all__ = [
    "InputError",
    "Recorder",
    "RunError",
    "__version__",
    "audit",
    "clone",
    "cloning",
    "dream",
    "dreamer",
    "evaluate",
    "export",
    "load",
    "mismatch",
    "ppo",
    "record",
    "report",
    "resume",
    "train",
    "tune",
]

shorten_thread_spinning()

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_names(
        __name__,
        Recorder="auditing.recorder",
        audit="commands.auditing",
        clone="commands.cloning",
        cloning=None,
        dream="dreamer.training",
        dreamer=None,
        evaluate="commands.evaluation",
        export="commands.exporting",
        load="commands.loading",
        mismatch=None,
        ppo=None,
        record="commands.recording",
        report="commands.reporting",
        resume="commands.resuming",
        train="ppo.training",
        tune="language.tuning",
    )
