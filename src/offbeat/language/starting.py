"""The model that a run starts from: a base model with a fresh adapter, or an earlier run's policy."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from offbeat import storage
from offbeat.errors import InputError
from offbeat.language.chat import warn_of_unused_template_kwargs
from offbeat.language.config import HubConfig, ModelConfig, Precision
from offbeat.language.models import LanguageModel, ModelSpec, load_model
from offbeat.language.policy import KIND, LanguagePolicy, find_base_model, restore_policy
from offbeat.runs.config import RunConfig
from offbeat.runs.folder import policy_path
from offbeat.seeds import Stream, generator
from offbeat.settings import resolve_config
from offbeat.training.method import BuildRequest

WHOLE_TURNS_KEY = "renders_whole_turns"
"""The key in a run's config.json for `LanguageModel.renders_whole_turns`. Runs that began in format 1 lack it."""


@dataclass(frozen=True)
class StartingModel:
    """A run's model before any training, with what loading it has settled."""

    model: LanguageModel
    policy: LanguagePolicy | None
    """The policy that `--init` names, if any. Its weights are in `model`."""
    settings: Mapping[str, Any]
    """The settings that follow from the model, such as its revision."""


def load_starting_model(request: BuildRequest, precision: Precision = "fp32", *, shards: bool = False) -> StartingModel:
    """Load the model that the settings name. With a checkpoint to resume from, `--init` is not read again.

    `precision` is that of the frozen weights under an adapter. Full weights are float32, and if the run `shards`
    them, they stay on the CPU.
    """
    given = request.settings
    hub_config, run_config = resolve_config(HubConfig, given), resolve_config(RunConfig, given)
    renders_whole_turns = request.resumed is None or bool(request.resumed.read_config().get(WHOLE_TURNS_KEY))

    def load(spec: ModelSpec, seed: int = 0) -> LanguageModel:
        is_full = spec.lora_rank is None
        spec = spec if is_full else replace(spec, precision=precision)
        device = "cpu" if is_full and shards else run_config.device
        model = load_model(spec, device, seed=seed, trust_remote_code=hub_config.trust_remote_code)
        return replace(model, renders_whole_turns=renders_whole_turns)

    if given.get("init") is None or request.has_checkpoint:
        lora_rank = None if given.get("full_weights") else given.get("lora_rank", ModelConfig.lora_rank)
        spec = ModelSpec(given["model"], hub_config.revision, lora_rank, hub_config.chat_template_kwargs or {})
        model = load(spec, seed=int(generator(run_config.seed, Stream.WEIGHTS).integers(2**63)))
        policy = None
    else:
        path = policy_path(given["init"])
        tensors, header = storage.load_tensors(path)
        if header.get("kind") != KIND:
            raise InputError(f"{path} is of the kind {header.get('kind')!r}, but --init takes a language policy here.")
        with storage.reporting_damage(path):
            spec = find_base_model(header["base"], path, given.get("model"))
            if hub_config.chat_template_kwargs is not None:
                spec = replace(spec, chat_template_kwargs=hub_config.chat_template_kwargs)
            model = load(spec)
            policy = restore_policy(model, tensors, header, seed=None)

    return StartingModel(model, policy, settings={} if request.resumed else _model_settings(model, given))


def _model_settings(model: LanguageModel, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the loaded model fixes. The user's must not contradict those of the `--init` policy."""
    spec = model.spec
    init = given.get("init") and str(policy_path(given["init"]).resolve())

    adapter_settings: dict[str, Any] = {"full_weights": spec.lora_rank is None}
    if spec.lora_rank is not None:
        adapter_settings["lora_rank"] = spec.lora_rank
    for name, value in adapter_settings.items():
        if given.get(name, value) != value:
            raise InputError(f"{name} is {given[name]}, but {init} has {value}. With --init, leave {name} out.")

    warn_of_unused_template_kwargs(model)
    return {
        "model": spec.name,
        "revision": spec.revision,
        "init": init,
        "chat_template_kwargs": dict(spec.chat_template_kwargs) or given.get("chat_template_kwargs"),
        **adapter_settings,
    }
