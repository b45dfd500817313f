"""`tune`. Nothing heavy is imported until the settings have passed."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from offbeat import settings as setting_tools
from offbeat.errors import InputError, import_extra
from offbeat.language.config import TuneConfig
from offbeat.runs.journal import Callback, Watch
from offbeat.runs.result import Result
from offbeat.runs.starting import Launch, asked_settings, check_runnable, training_command


@training_command
def tune(
    model: str | os.PathLike,
    *,
    prompts: str | os.PathLike | Sequence[Any] | None = None,
    reward: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None = None,
    eval_prompts: str | os.PathLike | Sequence[Any] | None = None,
    out: str | os.PathLike | None = None,
    config: str | os.PathLike | None = None,
    seeds: Sequence[int] | str | None = None,
    metadata: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Reinforce a causal language model, and return where the run is and how it did.

    Args:
        model: its name on the Hugging Face Hub, or a folder.
        prompts: a table whose `prompt` column is text or chat messages, or a list of such rows or of texts.
        reward: a function in TRL's form, `path/file.py:name`, or a list of either.
        eval_prompts: held-out prompts, in the same forms. By default, a share of `prompts`.
    """
    given = {"model": model, "prompts": prompts, "reward": reward, "eval_prompts": eval_prompts}
    settings |= {key: own for key, own in given.items() if own is not None}
    values, launch = asked_settings(config, settings, Launch(out, seeds, metadata, Watch(callback, progress)))
    objects = {key: values.pop(key, None) for key in ("prompts", "eval_prompts", "reward")}
    asked = setting_tools.build(TuneConfig, values)
    if asked.model is None:
        raise InputError("There is no model. Give its name on the Hugging Face Hub, or its folder.")
    if objects["prompts"] is None:
        raise InputError("There are no prompts. Give --prompts FILE.")
    check_runnable(asked)
    return import_extra("offbeat.language.tasks", "language").start_run(asked, values, launch, **objects)
