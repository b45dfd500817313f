"""Behaviour cloning's entry in the registry: from a request to a run that is ready to train a control policy."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from offbeat.cloning.config import CloneConfig, Preset, automatic_settings
from offbeat.cloning.report import REPORT
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.dataset import OfflineDataset
from offbeat.data.demos.formats.locating import locate_data
from offbeat.data.demos.reading import READING_RULES, read_demonstrations, was_read_as_format_1
from offbeat.envs.probe import probe_env
from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError
from offbeat.policies.policy import Policy
from offbeat.policies.spec import PolicySpec, new_spec, resolved_network_settings, with_custom_encoder, with_masks
from offbeat.runs.folder import Checkpoint, RunFolder
from offbeat.settings import resolve_config
from offbeat.training.method import BuildRequest, Method, Setup
from offbeat.training.progress import show_lines
from offbeat.training.saved_policies import load_saved_spec, load_starting_policy
from offbeat.training.trainer import RunContext, Trainer

MLP_PRESET = Preset(effective_batch=256, learning_rate=3e-3, epochs=5, min_steps=20_000, min_validate_every=100)
TRUNK_PRESET = replace(MLP_PRESET, learning_rate=1e-3)
IMAGE_PRESET = replace(MLP_PRESET, learning_rate=5e-4, effective_batch=64)
SEQUENCE_LENGTH = 32


def build(request: BuildRequest) -> Setup:
    """Read the demonstrations, and resolve the policy's architecture and the settings."""
    start, fixed_by_start = load_starting_policy(request)
    source = request.optional_env_source()
    if request.resumed is None:
        data = request.read_once("data", lambda: locate_data(request.inputs["data"]))
        dataset, spec, start = _read_for_new_run(request, data, source, start)
    else:
        data = request.resumed.data_paths()
        dataset, spec = _read_for_resumed_run(request, request.resumed)
    if start is not None:
        start = start.for_spaces(spec.obs, spec.action, "the data")

    automatic = automatic_settings(request.settings, _choose_preset(spec), dataset.counts["train_rows"])
    automatic["sequence_length"] = SEQUENCE_LENGTH
    config = resolve_config(CloneConfig, automatic, request.settings, fixed_by_start, resolved_network_settings(spec))

    def make_trainer(context: RunContext, checkpoint: Checkpoint | None) -> Trainer:
        # Imported here, so that bad input and reports do not wait for torch.
        from offbeat.cloning.model import ControlModel
        from offbeat.cloning.trainer import CloningTrainer

        model = ControlModel(config, dataset, spec, start, context, checkpoint)
        return CloningTrainer(config, model, source, context, checkpoint)

    return Setup(config, make_trainer, source, data_record(data, source) | {"policy": spec.to_json()})


def _choose_preset(spec: PolicySpec) -> Preset:
    if spec.preprocessor.image_fields:
        return IMAGE_PRESET
    return TRUNK_PRESET if spec.has_trunk else MLP_PRESET


def _read_for_new_run(
    request: BuildRequest, data: list[Any], source: EnvSource | None, start: Policy | None
) -> tuple[OfflineDataset, PolicySpec, Policy | None]:
    """Read the data in the environment's spaces, or else the starting policy's, or else spaces inferred from it."""
    given = request.settings
    demo_config = resolve_config(DemoConfig, given)
    layouts = None
    reads_masks = given.get("masks") is not False
    if source is not None:
        probe = probe_env(source, look_for_masks=reads_masks)
        layouts = (probe.obs, probe.action)
        reads_masks = probe.has_masks
        start = start and start.for_spaces(*layouts, source.name)
    dataset = read_demonstrations(data, demo_config, layouts, start.spec if start else None, reads_masks=reads_masks)
    if request.show_progress:
        show_lines(dataset.summary)

    if start is None:
        spec = new_spec(
            given, dataset.obs_layout, dataset.action_layout, is_atari=source is not None and source.is_atari
        )
    else:
        spec = start.spec.with_spaces(dataset.obs_layout, dataset.action_layout)
    has_masks = reads_masks and (source is not None or dataset.masks is not None)
    spec = replace(
        with_masks(spec, given.get("masks"), has_masks, source.name if source else "the data"),
        obs_columns=dataset.obs_columns,
        action_columns=dataset.action_columns,
        is_inferred=source is None and (start is None or start.spec.is_inferred),
    )
    if start is None:
        spec = with_custom_encoder(spec, request.inputs.get("encoder"), demo_config.seed)
    return dataset, spec, start


def _read_for_resumed_run(request: BuildRequest, folder: RunFolder) -> tuple[OfflineDataset, PolicySpec]:
    spec = load_saved_spec(folder, request.inputs.get("encoder"))
    dataset = read_demonstrations(
        folder.data_paths(),
        resolve_config(DemoConfig, request.settings),
        (spec.obs, spec.action),
        spec,
        reads_masks=spec.uses_masks,
        are_layouts_inferred=spec.is_inferred,
        is_format_1=was_read_as_format_1(folder.read_config()),
    )
    check_data_is_unchanged(folder, dataset.fingerprint())
    return dataset, spec


def data_record(data: list[Any], source: EnvSource | None) -> dict[str, Any]:
    """What config.json records of the data: its paths, unless some is in memory, and the version of the reader."""
    paths = [str(path.resolve()) for path in data] if all(isinstance(path, Path) for path in data) else None
    record = {"data": paths, "reading_rules": READING_RULES}
    if source is not None:
        return record
    # A run without an environment is named after its data.
    first = Path(paths[0] if paths else "arrays")
    return record | {"env_name": first.parent.name if first.name == "data" else first.name, "has_env": False}


def check_data_is_unchanged(resumed: RunFolder | None, fingerprint: str, advice: str | None = None) -> None:
    """Raise InputError if a run is being resumed on other data than its checkpoint was trained on."""
    checkpoint = resumed and resumed.read_checkpoint()
    if resumed and checkpoint and checkpoint.header["data"] != fingerprint:
        advice = advice or f"go on with the new data as a second stage: offbeat clone DATA --init {resumed.path}"
        raise InputError(f"The data has changed since {resumed.path} began. Restore it, or {advice}")


METHOD = Method(
    config=CloneConfig,
    inputs=("data", "env", "encoder"),
    resume_options=("env", "encoder"),
    build=build,
    memory_settings="--microbatch",
    is_data_parallel=True,
    report=REPORT,
)
