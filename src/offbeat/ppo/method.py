"""PPO's entry in the registry: from a request to a run that is ready to train."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from offbeat import settings
from offbeat.data.demos.dataset import OfflineDataset
from offbeat.envs.probe import EnvProbe, probe_env
from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError, notify
from offbeat.policies.actions import check_explorable, off_policy_algo_for
from offbeat.policies.critic_keys import with_critic_keys
from offbeat.policies.distributions import max_entropy
from offbeat.policies.policy import Policy
from offbeat.policies.spec import PolicySpec, new_spec, with_custom_encoder, with_masks
from offbeat.ppo import defaults
from offbeat.ppo.config import PPOConfig, WarmStartConfig
from offbeat.ppo.report import REPORT
from offbeat.ppo.trainer import PPOTrainer
from offbeat.runs.folder import Checkpoint
from offbeat.sampling.local import SamplerSpec
from offbeat.training.demos import absolute_demo_paths, locate_demos
from offbeat.training.devices import settings_from_simulator
from offbeat.training.method import BuildRequest, Method, Setup
from offbeat.training.placement import check_cluster, implied_settings
from offbeat.training.progress import show_lines
from offbeat.training.saved_policies import load_saved_spec, load_starting_policy
from offbeat.training.trainer import RunContext, Trainer

FEW_STEPS = 50_000


def build(request: BuildRequest) -> Setup:
    """Check the settings against the environment, resolve the automatic ones, and load any warm start's inputs."""
    start, fixed_by_start = load_starting_policy(request)
    given = {**request.settings, **implied_settings(request), **fixed_by_start}
    if given.get("init") is None:
        _refuse_warm_start_settings(given)
    given["demos"] = absolute_demo_paths(given)

    source = request.env_source()
    probe = probe_env(
        source, needs_eval_env=bool(given.get("eval_every")), look_for_masks=given.get("masks") is not False
    )
    if start is not None:
        start = start.for_spaces(probe.obs, probe.action, source.name)
    given |= settings_from_simulator(given, probe, source.name)
    spec = _policy_spec(request, given, start, source, probe)

    config = defaults.resolve(_for_these_ranks(given, request, probe), source, spec, probe, request.ranks)
    check_cluster(config)
    demos = None
    if start is not None and config.demos:
        demos = request.read_once("demos", lambda: _read_demos(config, spec))
    if start is not None and config.warmup_steps >= config.steps:
        notify(f"All {config.steps:,} steps go to the warm-up, so the actor will not change in this run.")
    if request.show_progress and request.resumed is None and start is None and config.steps <= FEW_STEPS:
        _mention_off_policy_algorithm(spec)

    record = {
        "policy": spec.to_json(),
        "largest_entropy": None if spec.action.n_continuous else max_entropy(spec.action),
    }
    if config.on_device:
        return Setup(config, partial(_device_trainer, config, source, spec), source, record)
    return Setup(config, partial(PPOTrainer, config, source, spec, probe.agents, start, demos), source, record)


def _device_trainer(
    config: PPOConfig, source: EnvSource, spec: PolicySpec, context: RunContext, checkpoint: Checkpoint | None
) -> Trainer:
    from offbeat.on_device.trainer import DeviceTrainer  # only now, so that other runs never load torch
    from offbeat.ppo.device_learner import DevicePPO

    sampler_spec = SamplerSpec(source, spec, 0, context.ranks.share(config.envs), config.envs)
    make_learner = partial(DevicePPO, config, spec, context.ranks)
    return DeviceTrainer(config, sampler_spec, config.rollout_steps, 1, make_learner, context, checkpoint)


def _for_these_ranks(given: dict[str, Any], request: BuildRequest, probe: EnvProbe) -> dict[str, Any]:
    """A run may resume on another number of ranks, each of which makes a whole vector environment."""
    n_ranks, changes = request.ranks.count, {}
    if n_ranks > 1 and given.get("ray") is not None:
        raise InputError("Under torchrun each rank steps its own environments. Use --ray none, or start one process.")
    if request.resumed is not None and probe.fixed_envs and given["envs"] % probe.fixed_envs == 0:
        changes["envs"] = probe.fixed_envs * n_ranks
    if request.resumed is not None and given.get("workers") and "workers" not in request.changed:
        changes["workers"] = min(given["workers"], given["envs"] // probe.agents // n_ranks)
    return given | changes


def _mention_off_policy_algorithm(spec: PolicySpec) -> None:
    if not spec.memory and (algo := off_policy_algo_for(spec.action)):
        show_lines([f"With so few steps, --algo {algo} usually learns more than PPO, but takes longer for each."])


def _refuse_warm_start_settings(given: Mapping[str, Any]) -> None:
    without_warm_start = settings.resolve_config(WarmStartConfig, defaults.NO_WARM_START)
    for name, value in vars(without_warm_start).items():
        if given.get(name, value) != value:
            raise InputError(f"{name} applies only to a run that starts from a policy. Add --init, or leave it out.")


def _policy_spec(
    request: BuildRequest, given: Mapping[str, Any], start: Policy | None, source: EnvSource, probe: EnvProbe
) -> PolicySpec:
    """The resumed run's architecture, the starting policy's, or a new one from the settings."""
    encoder = request.inputs.get("encoder")
    if request.resumed is not None:
        spec = load_saved_spec(request.resumed, encoder)
        spec.check_fits(probe.obs, probe.action, source.name)
        return spec
    check_explorable(probe.action)
    if start is None:
        spec = new_spec(given, probe.obs, probe.action, is_atari=source.is_atari)
        spec = with_custom_encoder(spec, encoder, given.get("seed", PPOConfig.seed))
        spec = with_critic_keys(spec, given.get("critic_keys", ()))
    else:
        spec = replace(start.spec, is_inferred=False)
    return with_masks(spec, given.get("masks"), probe.has_masks, source.name)


def _read_demos(config: PPOConfig, spec: PolicySpec) -> OfflineDataset:
    """Read `config.demos`, with the split and weights of any cloning run among them."""
    from offbeat.data.demos.reading import read_demonstrations  # only now, so that other runs start sooner

    paths, demo_config = locate_demos(config.demos)
    return read_demonstrations(paths, demo_config, (spec.obs, spec.action), spec, reads_masks=spec.uses_masks)


METHOD = Method(
    config=PPOConfig,
    inputs=("env", "encoder"),
    resume_options=("env", "encoder", "workers", "ray"),
    build=build,
    report=REPORT,
    memory_settings="--minibatch-size, --rollout-steps or the number of environments",
    is_data_parallel=True,
    search_space=defaults.search_space,
)
