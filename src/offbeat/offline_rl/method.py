"""Offline RL's entry in the registry: from a request to a run that is ready to train."""

from dataclasses import replace
from typing import Any

from offbeat.cloning.method import check_data_is_unchanged, data_record
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.formats.locating import locate_data
from offbeat.data.demos.logs import Logs, as_logs
from offbeat.data.demos.reading import read_data, require_rewards
from offbeat.envs.probe import probe_env
from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError
from offbeat.offline_rl.config import OfflineConfig
from offbeat.offline_rl.learner import recipe_for
from offbeat.offline_rl.report import REPORT
from offbeat.policies.actions import off_policy_algo_for
from offbeat.policies.spec import PolicySpec, new_spec, with_masks
from offbeat.runs.folder import Checkpoint
from offbeat.settings import resolve_config
from offbeat.training.method import BuildRequest, Method, Setup
from offbeat.training.placement import choose_engine
from offbeat.training.progress import show_lines
from offbeat.training.saved_policies import load_saved_spec
from offbeat.training.trainer import RunContext, Trainer

# Values need many backups however short the log, but one-step rewards are soon overfitted.
_MIN_STEPS, _MAX_CONTINUOUS_STEPS, _MAX_DISCRETE_STEPS, _STEPS_PER_ROW = 20_000, 60_000, 120_000, 0.6
_MIN_BANDIT_STEPS, _BANDIT_EPOCHS = 1600, 20
# Features and action dimensions together. Narrow critics take under half the time of wide ones.
_NARROW_CRITIC, _MAX_INPUTS_FOR_NARROW_CRITICS = (128, 128), 32


def build(request: BuildRequest) -> Setup:
    """Read the logs, and resolve the policy's architecture and the settings."""
    given, resumed = request.settings, request.resumed
    for name in ("deviations", "thresholds"):
        if given.get(name) == ():
            raise InputError(f"{name} (--{name}) is empty, but needs a number for each stage.")
    # Without an environment, max_episode_steps describes the logs.
    is_of_logs = "env" not in request.inputs and resumed is None
    source = replace(
        request, settings={**given, "max_episode_steps": None} if is_of_logs else given
    ).optional_env_source()
    data: list[Any] = (
        request.read_once("data", lambda: locate_data(request.inputs["data"]))
        if resumed is None
        else resumed.data_paths()
    )
    spec = None if resumed is None else load_saved_spec(resumed, None)
    logs = request.read_once("logs", lambda: _read_logs(request, data, source, spec))
    check_data_is_unchanged(resumed, logs.dataset.fingerprint(), "start a new run.")
    spec = spec or _new_spec(request, logs, source)

    has_images, is_bandit = bool(spec.preprocessor.image_fields), logs.kind == "bandit"
    batch_size = given.get("batch_size", 32 if has_images else 128)
    steps = (
        max(_MIN_BANDIT_STEPS, _BANDIT_EPOCHS * len(logs.rows) // batch_size)
        if is_bandit
        else max(_MIN_STEPS, int(_STEPS_PER_ROW * len(logs.rows)))
    )
    is_continuous = spec.action.n_continuous > 0
    steps = given.get("steps", min(_MAX_CONTINUOUS_STEPS if is_continuous else _MAX_DISCRETE_STEPS, steps))
    automatic = {
        "steps": steps,
        "batch_size": batch_size,
        "learning_rate": 3e-4 if has_images else 1e-3,
        "tau": 0.02 if is_continuous else 0.01,
        "log_every": max(1, steps // 100),
    }
    architecture = {"hidden": spec.hidden, "critic_hidden": spec.critic_hidden, **vars(spec.preprocessing)}
    engine_request = {**given, "engine": "torch"} if "device" in request.changed and given["device"] != "cpu" else given
    config = resolve_config(
        OfflineConfig, automatic, given, architecture, {"engine": choose_engine(engine_request, spec)}
    )

    def make_trainer(context: RunContext, checkpoint: Checkpoint | None) -> Trainer:
        from offbeat.offline_rl.trainer import OfflineTrainer  # only now, so that a report does not wait for Numba

        return OfflineTrainer(config, logs, spec, source, context, checkpoint)

    return Setup(config, make_trainer, source, data_record(data, source) | {"policy": spec.to_json()})


def _read_logs(request: BuildRequest, data: list[Any], source: EnvSource | None, spec: PolicySpec | None) -> Logs:
    """In the resumed run's spaces, or else the environment's, or else in spaces that are inferred."""
    config, layouts = resolve_config(DemoConfig, request.settings, {"validation": 0}), None
    if spec is not None:
        layouts = spec.obs, spec.action
    elif source is not None:
        probe = probe_env(source, look_for_masks=False)
        layouts = probe.obs, probe.action
    is_inferred = spec is not None and spec.is_inferred
    reading = read_data(
        data, config, layouts, spec, are_layouts_inferred=is_inferred, reads_outcomes=True, reads_probabilities=True
    )
    require_rewards(reading.tables, "offline RL needs", ", or use `offbeat clone`")
    if request.show_progress and spec is None:
        show_lines(reading.dataset.summary[:-1])
    return as_logs(reading, config, source.time_limit if source else request.settings.get("max_episode_steps"))


def _new_spec(request: BuildRequest, logs: Logs, source: EnvSource | None) -> PolicySpec:
    given, dataset = request.settings, logs.dataset
    if off_policy_algo_for(dataset.action_layout) is None:
        raise InputError(
            f"Offline RL takes discrete actions, or numbers between two bounds, but the actions are "
            f"{dataset.action_layout.space}. Pick columns of one kind with --action, or use `offbeat clone`."
        )
    spec = new_spec(given, dataset.obs_layout, dataset.action_layout, is_atari=source is not None and source.is_atari)
    recipe = recipe_for(spec)
    defaults = recipe.defaults({"steps": 0}, spec)
    if spec.encoded_width + spec.action.width <= _MAX_INPUTS_FOR_NARROW_CRITICS:
        defaults["critic_hidden"] = _NARROW_CRITIC
    chosen = defaults | dict(given)
    return replace(
        with_masks(spec, None, dataset.masks is not None, "the data"),
        head=recipe.head,
        activation="relu",
        obs_columns=dataset.obs_columns,
        action_columns=dataset.action_columns,
        is_inferred=source is None,
        **{name: chosen[name] for name in recipe.architecture},
    )


METHOD = Method(
    config=OfflineConfig,
    inputs=("data", "env"),
    resume_options=("env",),
    build=build,
    memory_settings="--batch-size",
    report=REPORT,
)
