"""The model that a run begins with: a fresh adapter on a base model, or an earlier run's weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from offbeat import storage
from offbeat.errors import InputError
from offbeat.language.base import base_recipe
from offbeat.language.chat import check_kwargs_are_read
from offbeat.language.config import ImitationConfig, TuneConfig
from offbeat.language.models import LanguageModel, Recipe, open_model
from offbeat.language.policy import KIND, DecisionPolicy, TextPolicy, policy_on
from offbeat.runs.folder import policy_path
from offbeat.seeds import Stream, generator

Config = TypeVar("Config", TuneConfig, ImitationConfig)

WHOLE_TURNS = "renders_whole_turns"
"""A key of a run's record. Runs that began in format 1 lack it."""


def starting_model(
    config: TuneConfig | ImitationConfig, renders_whole_turns: bool = True
) -> tuple[LanguageModel, TextPolicy | DecisionPolicy | None]:
    """And the policy of `init`, whose model it then is."""
    if config.init is None:
        assert config.model is not None
        rank = None if config.full_weights else config.lora_rank
        recipe = Recipe(config.model, config.revision, rank, config.chat_template_kwargs or {})
        seed = int(generator(config.seed, Stream.WEIGHTS).integers(2**63))
        model = open_model(recipe, config.device, seed=seed, trust_remote_code=config.trust_remote_code)
        return replace(model, renders_whole_turns=renders_whole_turns), None
    path = policy_path(config.init)
    tensors, header = storage.load_tensors(path)
    if header.get("kind") != KIND:
        raise InputError(f"{path} is of the kind {header.get('kind')!r}, but --init takes a language policy here.")
    with storage.reporting_damage(path):
        recipe = base_recipe(header["base"], path, config.model)
        if config.chat_template_kwargs is not None:
            recipe = replace(recipe, chat_template_kwargs=config.chat_template_kwargs)
        model = open_model(recipe, config.device, trust_remote_code=config.trust_remote_code)
        model = replace(model, renders_whole_turns=renders_whole_turns)
        return model, policy_on(model, tensors, header, None)


def pinned(config: Config, model: LanguageModel, given: Mapping[str, Any]) -> Config:
    """The settings as the model has settled them. `given` are those that the user chose."""
    rank, init = model.recipe.lora_rank, config.init and str(policy_path(config.init).resolve())
    own: dict[str, Any] = {"full_weights": rank is None, "lora_rank": rank or config.lora_rank}
    if clash := next((name for name in own if name in given and getattr(config, name) != own[name]), None):
        raise InputError(f"{clash} is {given[clash]}, but {init} has {own[clash]}. With --init, leave {clash} out.")
    check_kwargs_are_read(model)
    own["chat_template_kwargs"] = dict(model.recipe.chat_template_kwargs) or config.chat_template_kwargs
    return replace(config, model=model.recipe.name, revision=model.recipe.revision, init=init, **own)


def as_chosen(asked: Config, config: Config) -> Config:
    """What the user named, in its pinned form. A run's record would otherwise take that for an automatic choice."""
    return replace(asked, model=config.model, init=config.init, revision=asked.revision and config.revision)
