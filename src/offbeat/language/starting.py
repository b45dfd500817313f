"""The model that a run begins with: a fresh adapter on a base model, or an earlier run's weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from offbeat import storage
from offbeat.errors import InputError
from offbeat.language.base import base_recipe
from offbeat.language.chat import check_kwargs_are_read
from offbeat.language.config import HubConfig, ModelConfig
from offbeat.language.models import LanguageModel, Recipe, open_model
from offbeat.language.policy import KIND, DecisionPolicy, TextPolicy, policy_on
from offbeat.runs.config import RunConfig
from offbeat.runs.folder import policy_path
from offbeat.seeds import Stream, generator
from offbeat.settings import resolve_config
from offbeat.training.method import BuildRequest

WHOLE_TURNS = "renders_whole_turns"
"""A key of a run's config.json. Runs that began in format 1 lack it."""


@dataclass(frozen=True)
class StartingModel:
    model: LanguageModel
    policy: TextPolicy | DecisionPolicy | None
    """The one that `init` names, whose model it then is."""
    settings: Mapping[str, Any]
    """Those that opening the model has settled, such as its revision."""


def open_starting_model(request: BuildRequest) -> StartingModel:
    given = request.settings
    hub_config, run_config = resolve_config(HubConfig, given), resolve_config(RunConfig, given)
    renders_whole_turns = request.resumed is None or bool(request.resumed.read_config().get(WHOLE_TURNS))

    def open_recipe(recipe: Recipe, **options: Any) -> LanguageModel:
        model = open_model(recipe, run_config.device, trust_remote_code=hub_config.trust_remote_code, **options)
        return replace(model, renders_whole_turns=renders_whole_turns)

    if given.get("init") is None or request.has_checkpoint:
        lora_rank = None if given.get("full_weights") else given.get("lora_rank", ModelConfig.lora_rank)
        recipe = Recipe(given["model"], hub_config.revision, lora_rank, hub_config.chat_template_kwargs or {})
        model = open_recipe(recipe, seed=int(generator(run_config.seed, Stream.WEIGHTS).integers(2**63)))
        policy = None
    else:
        path = policy_path(given["init"])
        tensors, header = storage.load_tensors(path)
        if header.get("kind") != KIND:
            raise InputError(f"{path} is of the kind {header.get('kind')!r}, but --init takes a language policy here.")
        with storage.reporting_damage(path):
            recipe = base_recipe(header["base"], path, given.get("model"))
            if hub_config.chat_template_kwargs is not None:
                recipe = replace(recipe, chat_template_kwargs=hub_config.chat_template_kwargs)
            model = open_recipe(recipe)
            policy = policy_on(model, tensors, header, None)
    return StartingModel(model, policy, {} if request.resumed else _settled_by(model, given))


def _settled_by(model: LanguageModel, given: Mapping[str, Any]) -> dict[str, Any]:
    recipe, init = model.recipe, given.get("init") and str(policy_path(given["init"]).resolve())
    trained: dict[str, Any] = {"full_weights": recipe.lora_rank is None}
    if recipe.lora_rank is not None:
        trained["lora_rank"] = recipe.lora_rank
    for name, value in trained.items():
        if given.get(name, value) != value:
            raise InputError(f"{name} is {given[name]}, but {init} has {value}. With --init, leave {name} out.")
    check_kwargs_are_read(model)
    return {
        "model": recipe.name,
        "revision": recipe.revision,
        "init": init,
        "chat_template_kwargs": dict(recipe.chat_template_kwargs) or given.get("chat_template_kwargs"),
        **trained,
    }
