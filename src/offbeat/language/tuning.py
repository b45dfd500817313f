"""`tune`. Nothing heavy is imported until the settings have passed."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from offbeat import settings as setting_tools
from offbeat.errors import InputError, import_extra
from offbeat.language.config import TuneConfig
from offbeat.runs.journal import Callback, Watch
from offbeat.runs.result import Result
from offbeat.runs.starting import Launch, asked_settings, check_runnable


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
        out: the run's folder, which must be new or empty. By default, a new one under `runs/`.
        config: a TOML file of settings, or a run's `config.json`. Keywords override it.
        seeds: makes one run for each seed, in `out/seed-N`, and a report that pools them.
        metadata: JSON values to keep in the policy file.
        callback: gets each batch's row of metrics. Returning False saves and stops.
        progress: whether to show progress on stderr.
        settings: any flag of `offbeat tune --help`, with underscores for dashes.
    """
    given = {"model": model, "prompts": prompts, "reward": reward, "eval_prompts": eval_prompts}
    values, seeds = asked_settings(
        config, seeds, settings | {key: own for key, own in given.items() if own is not None}
    )
    objects = {key: values.pop(key, None) for key in ("prompts", "eval_prompts", "reward")}
    asked = setting_tools.build(TuneConfig, values)
    if asked.model is None:
        raise InputError("There is no model. Give its name on the Hugging Face Hub, or its folder.")
    if objects["prompts"] is None:
        raise InputError("There are no prompts. Give --prompts FILE.")
    check_runnable(asked)
    launch = Launch(out, seeds, metadata, Watch(callback, progress))
    return import_extra("offbeat.language.tasks", "language").start_run(asked, values, launch, **objects)
