"""The model that a run begins with: a fresh adapter on a base model, or an earlier run's weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from offbeat import storage
from offbeat.errors import InputError
from offbeat.language.config import ImitationConfig, TuneConfig
from offbeat.language.models import LanguageModel, Recipe, located, open_model
from offbeat.language.policy import KIND, DecisionPolicy, TextPolicy, restore_policy
from offbeat.runs.folder import policy_path
from offbeat.seeds import Stream, generator

Config = TypeVar("Config", TuneConfig, ImitationConfig)


def starting_model(config: TuneConfig | ImitationConfig) -> tuple[LanguageModel, TextPolicy | DecisionPolicy | None]:
    """And the policy of `init`, whose model it then is."""
    if config.init is None:
        assert config.model is not None
        recipe = Recipe(config.model, config.revision, None if config.full_weights else config.lora_rank)
        seed = int(generator(config.seed, Stream.WEIGHTS).integers(2**63))
        return open_model(recipe, config.device, seed=seed, trust_remote_code=config.trust_remote_code), None
    path = policy_path(config.init)
    tensors, header = storage.load_tensors(path)
    if header.get("kind") != KIND:
        raise InputError(f"{path} is of the kind {header.get('kind')!r}, but --init takes a language policy here.")
    with storage.expected_whole(path):
        if config.model is not None and located(config.model) != header["base"]["name"]:
            raise InputError(f"{path} was trained from {header['base']['name']}, but the model is {config.model}.")
        policy = restore_policy(tensors, header, None, config.device, trust_remote_code=config.trust_remote_code)
    return policy.model, policy


def pinned(config: Config, model: LanguageModel, given: Mapping[str, Any]) -> Config:
    """The settings as the model has settled them. `given` are those that the user chose."""
    rank, init = model.recipe.lora_rank, config.init and str(policy_path(config.init).resolve())
    own: dict[str, Any] = {"full_weights": rank is None, "lora_rank": rank or config.lora_rank}
    if clash := next((name for name in own if name in given and getattr(config, name) != own[name]), None):
        raise InputError(f"{clash} is {given[clash]}, but {init} has {own[clash]}. With --init, leave {clash} out.")
    return replace(config, model=model.recipe.name, revision=model.recipe.revision, init=init, **own)


def as_chosen(asked: Config, config: Config) -> Config:
    """What the user named, in its pinned form. A run's record would otherwise take that for an automatic choice."""
    return replace(asked, model=config.model, init=config.init, revision=asked.revision and config.revision)
