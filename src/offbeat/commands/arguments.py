"""Merging a training command's keywords with its `--config`, and finding the method that they are for."""

import os
import typing
from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from offbeat import registry, storage
from offbeat.errors import InputError
from offbeat.policies.policy import KIND
from offbeat.runs.folder import policy_path
from offbeat.runs.inheritance import read_config_file
from offbeat.settings import convert


def merge_config_file(
    config_file: str | os.PathLike | None, keywords: Mapping[str, Any]
) -> tuple[dict[str, Any], Collection[str]]:
    """Layer the `keywords` over the file's settings. Also return the names of those that a rule had chosen."""
    keywords = dict(keywords)
    trust = keywords.pop("trust", False)
    if config_file is None:
        return keywords, ()
    from_file, automatic = read_config_file(Path(config_file).expanduser(), keywords, trust)
    return from_file | keywords, automatic


def training_kind(arguments: Mapping[str, Any]) -> str:
    """The algorithm that `train` is to use. A setting that only others have is refused."""
    algo = (
        convert("algo", arguments["algo"], registry.Algo)
        if "algo" in arguments
        else _algo_to_go_on_with(arguments.get("init"))
    )
    for name in sorted(arguments.keys() - _accepted_keywords(algo)):
        if owners := [other for other in typing.get_args(registry.Algo) if name in _accepted_keywords(other)]:
            raise InputError(
                f"{name} (--{name.replace('_', '-')}) is a setting of --algo {' or '.join(owners)}, but the algorithm "
                f"is {algo}. Leave it out, or change --algo."
            )
    return algo


def cloning_kind(arguments: Mapping[str, Any]) -> str:
    """Whether `clone` trains an MLP or a language model. A setting that only the other has is refused."""
    init = arguments.get("init")
    uses_model = arguments.get("model") is not None or (
        isinstance(init, str | os.PathLike) and storage.read_kind(policy_path(init)) == registry.LANGUAGE_POLICY
    )
    kind, other_kind = ("clone_language", "clone") if uses_model else ("clone", "clone_language")
    if misplaced := arguments.keys() & (_accepted_keywords(other_kind) - _accepted_keywords(kind)):
        other_form = "without --model" if uses_model else "with --model"
        raise InputError(f"{min(misplaced)} is a setting for cloning {other_form}. Leave it out.")
    return kind


def _algo_to_go_on_with(init: Any) -> str:
    """PPO, unless only SAC or DQN can start from this policy."""
    if not isinstance(init, str | os.PathLike) or storage.read_kind(policy_path(init)) != KIND:
        return "ppo"
    head = storage.load_tensors(policy_path(init))[1].get("network", {}).get("head")
    return {"squashed_gaussian": "sac", "q_values": "dqn"}.get(head, "ppo")


def _accepted_keywords(kind: str) -> set[str]:
    method = registry.get_method(kind)
    return {*method.inputs, *(field.name for field in fields(method.config))}
