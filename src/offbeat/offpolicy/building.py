"""From a request to a run of SAC or DQN that is ready to train."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from offbeat.data.demos.config import LogConfig
from offbeat.envs.layout import Layout
from offbeat.envs.probe import EnvProbe, probe_env
from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError, notify
from offbeat.exploration.bonus import STATE_LIMITS, suits_state_ensemble
from offbeat.offpolicy import defaults
from offbeat.offpolicy.config import OffPolicyConfig
from offbeat.offpolicy.engine import Algorithm
from offbeat.offpolicy.goals import GoalProbe, check_goal_space, has_goals, probe_goals
from offbeat.offpolicy.replay import Transitions, bytes_per_row
from offbeat.offpolicy.trainer import OffPolicyTrainer, RunInputs
from offbeat.policies.actions import first_unbounded, off_policy_algo_for
from offbeat.policies.critic_keys import with_critic_keys
from offbeat.policies.policy import Policy
from offbeat.policies.spec import Head, PolicySpec, new_spec, with_custom_encoder, with_masks
from offbeat.runs.folder import Checkpoint
from offbeat.sampling.local import SamplerSpec
from offbeat.settings import refuse_idle_settings, resolve_config
from offbeat.storage import Tensors
from offbeat.training.demos import absolute_demo_paths
from offbeat.training.devices import settings_from_simulator
from offbeat.training.method import BuildRequest, Setup
from offbeat.training.placement import Given, check_cluster, default_steps, implied_settings
from offbeat.training.progress import show_lines
from offbeat.training.saved_policies import load_saved_spec, load_starting_policy
from offbeat.training.trainer import RunContext, Trainer

_DEPENDENT_SETTINGS = {
    "init": ("imitation_coef", "hold_steps"),
    "her": ("her_fraction",),
    "demos": ("demo_fraction", *(field.name for field in fields(LogConfig))),
}
_CONFLICTS_WITH_EXPLORER = {
    "her": "which explores by goals",
    "cost_limit": "which the explorer would not keep",
    "init": "which judges the policy by the collected episodes",
    "stop_at_return": "which judges the policy by the collected episodes",
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How an algorithm's runs are built."""

    name: str
    config: type[OffPolicyConfig]
    algorithm: Algorithm
    head: Head
    architecture: tuple[str, ...]
    """The settings that are also fields of its `PolicySpec`."""
    usual_update_ratio: float
    defaults: Callable[[Given, PolicySpec], dict[str, Any]]
    """Its own automatic settings, and all of `architecture`. The spec has only its spaces and preprocessing."""
    make_device_learner: Callable[[Any, PolicySpec, Algorithm, Tensors | None], Any] | None = None
    """For `on_device`. Its last argument is a checkpoint's tensors."""


def build(recipe: Recipe, request: BuildRequest) -> Setup:
    """Check the settings against the environment, resolve the automatic ones, and read --init and --demos."""
    start, fixed_by_start = load_starting_policy(request, partial(_settings_fixed_by_start, recipe))
    given = {**request.settings, **implied_settings(request), **fixed_by_start}
    given["demos"] = absolute_demo_paths(given)
    refuse_idle_settings(given, OffPolicyConfig, _DEPENDENT_SETTINGS)

    source = request.env_source()
    probe = probe_env(
        source, needs_eval_env=bool(given.get("eval_every")), look_for_masks=given.get("masks") is not False
    )
    given |= settings_from_simulator(given, probe, source.name)
    given.setdefault("steps", default_steps(given, probe.fixed_envs, defaults.STEPS_PER_COPY))
    _check_action_space(recipe.name, probe.action, source.name)
    goals = _probe_goals(given, source, probe, is_new=request.resumed is None)
    if start is not None:
        start = start.for_spaces(probe.obs, probe.action, source.name)
    spec = _policy_spec(recipe, request, given, start, source, probe)

    row_bytes = bytes_per_row(spec, n_extras=len(goals.info_keys) + 1 if goals else 0)
    config = resolve_config(
        recipe.config,
        defaults.learning_defaults(given, source, spec, recipe.usual_update_ratio),
        recipe.defaults(given, spec),
        given,
        defaults.settle_collection(given, source, spec, probe, row_bytes),
        vars(spec.preprocessing) | ({"masks": True} if spec.needs_masks else {}),
    )
    check_cluster(config)
    _check_exploration(config, spec)
    if config.learning_starts >= config.steps:
        notify(
            f"learning_starts is {config.learning_starts:,}, so the policy will not learn in {config.steps:,} steps."
        )

    if config.on_device:
        make_trainer = partial(_device_trainer, recipe, config, source, spec)
        return Setup(config, make_trainer, source, {"policy": spec.to_json()})

    demos = None
    if config.demos and not request.has_checkpoint:
        demos = request.read_once("demos", lambda: _read_demos(request, config, spec, source, goals))
    inputs = RunInputs(
        algorithm=recipe.algorithm,
        config=config,
        source=source,
        spec=spec,
        agents=probe.agents,
        goals=goals,
        cost_limit=given.get("cost_limit"),
        start=start,
        demos=demos,
    )
    return Setup(config, partial(OffPolicyTrainer, inputs), source, {"policy": spec.to_json()})


def _device_trainer(
    recipe: Recipe,
    config: OffPolicyConfig,
    source: EnvSource,
    spec: PolicySpec,
    context: RunContext,
    checkpoint: Checkpoint | None,
) -> Trainer:
    from offbeat.on_device.trainer import DeviceTrainer  # only now, so that other runs never load torch

    assert recipe.make_device_learner is not None  # or `on_device` was refused
    sampler_spec = SamplerSpec(source, spec, 0, range(config.envs), config.envs)
    make_learner = partial(recipe.make_device_learner, config, spec, recipe.algorithm)
    return DeviceTrainer(
        config, sampler_spec, config.rollout_steps, config.log_every, make_learner, context, checkpoint
    )


def _settings_fixed_by_start(recipe: Recipe, spec: PolicySpec, path: Path) -> dict[str, Any]:
    """Its preprocessing, so that both policies read the same batch, and its architecture if its weights are taken."""
    if spec.memory:
        raise InputError(f"{path} has a GRU, but --algo {recipe.name} has none. Start PPO from it, or use --frames.")
    names = (*recipe.architecture, "critic_keys") if spec.head == recipe.head and spec.has_layer_norm else ()
    return vars(spec.preprocessing) | {name: getattr(spec, name) for name in names}


def _check_exploration(config: OffPolicyConfig, spec: PolicySpec) -> None:
    if config.explore == "none":
        if config.intrinsic_scale != OffPolicyConfig.intrinsic_scale:
            raise InputError("intrinsic_scale applies only with --explore bonus. Add that, or leave it out.")
        return
    if spec.preprocessor.image_fields or not suits_state_ensemble(spec.preprocessor.vectors):
        raise InputError(f"--explore bonus reads {STATE_LIMITS}. For larger observations, use `offbeat dream`.")
    for name, reason in _CONFLICTS_WITH_EXPLORER.items():
        if (value := getattr(config, name, None)) is not None and value is not False:
            raise InputError(f"--explore bonus cannot go with --{name.replace('_', '-')}, {reason}. Leave one out.")


def _check_action_space(algo: str, action: Layout, env_name: str) -> None:
    if algo == (right_algo := off_policy_algo_for(action)):
        return
    unbounded = first_unbounded(action)
    if algo == "sac" and unbounded is not None and not action.options:
        raise InputError(
            f"--algo sac squashes each action between two bounds, but in {env_name} {unbounded.name} is unbounded: "
            f"{unbounded.space}. Give it finite bounds, or use --algo ppo."
        )
    takes = "Box actions" if algo == "sac" else "discrete actions"
    raise InputError(
        f"--algo {algo} takes {takes}, but {env_name} has {action.space}. Use --algo {right_algo or 'ppo'}."
    )


def _probe_goals(given: Given, source: EnvSource, probe: EnvProbe, *, is_new: bool) -> GoalProbe | None:
    if given.get("her"):
        check_goal_space(probe.obs, source.name)
        return probe_goals(source)
    if is_new and has_goals(probe.obs) and "her" not in given:
        notify(f"{source.name} has goals. If its reward is sparse, --her will learn far sooner.")
    return None


def _policy_spec(
    recipe: Recipe, request: BuildRequest, given: Given, start: Policy | None, source: EnvSource, probe: EnvProbe
) -> PolicySpec:
    """The resumed run's architecture, or a new one, which takes its preprocessing from any starting policy."""
    encoder = request.inputs.get("encoder")
    if request.resumed is not None:
        spec = load_saved_spec(request.resumed, encoder)
        spec.check_fits(probe.obs, probe.action, source.name)
        return spec
    if start is None:
        spec = new_spec(given, probe.obs, probe.action, is_atari=source.is_atari)
        spec = with_custom_encoder(spec, encoder, given.get("seed", OffPolicyConfig.seed))
    else:
        spec = replace(start.spec, action=probe.action, is_inferred=False)
    chosen = recipe.defaults(given, spec) | dict(given)
    spec = replace(spec, head=recipe.head, activation="relu", **{name: chosen[name] for name in recipe.architecture})
    spec = replace(spec, skips_layer_norm=False, has_cost_critics=given.get("cost_limit") is not None)
    spec = with_critic_keys(spec, given.get("critic_keys", ()) if hasattr(recipe.config, "critic_keys") else ())
    return with_masks(spec, given.get("masks"), probe.has_masks, source.name)


def _read_demos(
    request: BuildRequest, config: OffPolicyConfig, spec: PolicySpec, source: EnvSource, goals: GoalProbe | None
) -> Transitions:
    from offbeat.offpolicy.demos import read_transitions  # only now, so that other runs start sooner

    if spec.has_cost_critics:
        raise InputError(
            "Demonstrations keep no costs. Leave --demos or --cost-limit out; a clone can be given as --init."
        )
    if goals is not None and goals.info_keys:
        raise InputError(
            f"The compute_reward of {source.name} reads info, which demonstrations do not keep. Leave --demos or "
            "--her out; a clone of them can be given as --init."
        )
    transitions, summary = read_transitions(config, spec, source)
    if request.show_progress:
        show_lines(summary)
    return transitions
