"""`clone`, into a control policy or into a language model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from offbeat import storage
from offbeat.cloning import training
from offbeat.cloning.config import CloneConfig
from offbeat.commands.kinds import LANGUAGE_POLICY
from offbeat.envs.sources import EnvLike
from offbeat.errors import InputError, import_extra
from offbeat.language.config import ImitationConfig
from offbeat.runs.folder import policy_path
from offbeat.runs.journal import Callback, Watch
from offbeat.runs.result import Result
from offbeat.runs.starting import Launch, asked_settings, training_command, with_env_settings_of


@training_command
def clone(
    *data: Any,
    env: EnvLike | None = None,
    encoder: Any = None,
    model: str | os.PathLike | None = None,
    out: str | os.PathLike | None = None,
    config: str | os.PathLike | None = None,
    seeds: Sequence[int] | str | None = None,
    metadata: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Learn a policy from demonstrations, and return where the run is and how it did.

    Args:
        data: files, folders of them, Minari datasets, or mappings of arrays.
        env: gives the spaces, and a score at the end. Without it the spaces are inferred from the data.
        encoder: your own `torch.nn.Module` from observations to features, whatever makes one, or `file.py:name`.
        model: a causal language model to clone into, instead of an MLP: its name on the Hub, or a folder.
    """
    settings |= {key: own for key, own in {"model": model, "encoder": encoder}.items() if own is not None}
    values, launch = asked_settings(config, settings, Launch(out, seeds, metadata, Watch(callback, progress)))
    init = values.get("init")
    is_language = values.get("model") is not None or (
        isinstance(init, str | os.PathLike) and storage.kind_of(policy_path(init)) == LANGUAGE_POLICY
    )
    for_mlps, for_language = ({own.name for own in fields(kind)} for kind in (CloneConfig, ImitationConfig))
    if misplaced := values.keys() & ({"encoder", *for_mlps} - for_language if is_language else for_language - for_mlps):
        raise InputError(f"{min(misplaced)} is a setting for cloning with{'out' * is_language} --model. Leave it out.")
    if isinstance(init, str | os.PathLike):
        values = with_env_settings_of(policy_path(init), values, env)
    start_run = (import_extra("offbeat.language.imitation", "language") if is_language else training).start_run
    return start_run(data, env, values, launch)
