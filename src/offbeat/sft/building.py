"""From a request to a supervised fine-tuning run that is ready to train: its model and its examples."""

from dataclasses import replace

from offbeat.cloning.config import Preset, automatic_settings
from offbeat.cloning.method import check_data_is_unchanged, data_record
from offbeat.cloning.trainer import CloningTrainer
from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError
from offbeat.language.checks import make_checked_causal_lm
from offbeat.language.decisions import DecisionSpec
from offbeat.language.evaluation import check_env
from offbeat.language.policy import DecisionPolicy, LanguagePolicy, TextPolicy
from offbeat.language.starting import WHOLE_TURNS_KEY, StartingModel, load_starting_model
from offbeat.runs.folder import Checkpoint
from offbeat.settings import resolve_config
from offbeat.sft.config import ExampleConfig, SFTConfig
from offbeat.sft.examples import SFTDataset, find_sources, read_dataset
from offbeat.sft.model import SFTModel
from offbeat.training.method import BuildRequest, Setup
from offbeat.training.progress import show_lines
from offbeat.training.trainer import RunContext, Trainer

# Nothing is saved between validations, so they are frequent.
LORA_PRESET = Preset(
    effective_batch=16, learning_rate=5e-4, epochs=3, min_steps=1, min_validate_every=10, max_validate_every=100
)
FULL_PRESET = replace(LORA_PRESET, learning_rate=2e-5)


def build(request: BuildRequest) -> Setup:
    """Load and check all that a run needs, before its folder is written to."""
    given, folder = request.settings, request.resumed
    named_data = request.inputs["data"] if folder is None else folder.data_paths()
    data = request.read_once("data", lambda: find_sources(named_data))
    source = request.optional_env_source()
    start = load_starting_model(request)
    causal_lm = make_checked_causal_lm(start.model)

    example_config = resolve_config(ExampleConfig, given)
    dataset = read_dataset(data, example_config, start.model, _known_decisions(request, start))
    check_data_is_unchanged(folder, dataset.fingerprint())
    policy = _make_policy(start, dataset, source, example_config.seed)
    if request.show_progress and folder is None:
        show_lines(dataset.summary)

    preset = FULL_PRESET if start.model.spec.lora_rank is None else LORA_PRESET
    automatic = automatic_settings(given, preset, dataset.partition.counts["train_rows"])
    config = resolve_config(SFTConfig, automatic, given, start.settings)

    def make_trainer(context: RunContext, checkpoint: Checkpoint | None) -> Trainer:
        model = SFTModel(config, policy, causal_lm, dataset, context)
        return CloningTrainer(config, model, source, context, checkpoint)

    record = data_record(data, source) | {
        "policy": dataset.decisions and dataset.decisions.to_json(),
        WHOLE_TURNS_KEY: True,
    }
    return Setup(config, make_trainer, source, record)


def _known_decisions(request: BuildRequest, start: StartingModel) -> DecisionSpec | None:
    """The actions and side inputs, if an earlier stage or the resumed run has fixed them."""
    if isinstance(start.policy, DecisionPolicy):
        return start.policy.decisions
    stored = request.resumed and request.resumed.read_config()["policy"]
    return DecisionSpec.from_json(stored) if stored else None


def _make_policy(start: StartingModel, dataset: SFTDataset, source: EnvSource | None, seed: int) -> LanguagePolicy:
    """The policy to train. One that completes text may by default write half as much again as the longest target."""
    if dataset.decisions is None:
        if source is not None:
            raise InputError("These rows are prompts and completions, which play no environment. Leave --env out.")
        longest_target = max(len(example.target) for example in dataset.examples)
        return TextPolicy(start.model, max_new_tokens=longest_target + longest_target // 2, metadata={})

    if isinstance(start.policy, DecisionPolicy):
        policy = start.policy
    else:
        policy = DecisionPolicy(start.model, dataset.decisions, metadata={}, seed=seed)
    if source is not None:
        check_env(policy, source)
    return policy
