"""PPO's entry in the registry: from a request to a run that is ready to train."""

from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from offbeat import settings
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.dataset import OfflineDataset
from offbeat.envs.sources import EnvProbe, EnvSource, probe_env
from offbeat.errors import InputError, import_extra, notify
from offbeat.policies.actions import check_explorable
from offbeat.policies.distributions import max_entropy
from offbeat.policies.policy import Policy
from offbeat.policies.spec import PolicySpec, new_spec, with_custom_encoder, with_masks
from offbeat.ppo import defaults
from offbeat.ppo.config import PPOConfig, WarmStartConfig
from offbeat.ppo.report import REPORT
from offbeat.ppo.trainer import PPOTrainer
from offbeat.runs.folder import RunFolder
from offbeat.training.method import BuildRequest, Method, Setup
from offbeat.training.saved_policies import load_saved_spec, load_starting_policy


def build(request: BuildRequest) -> Setup:
    """Check the settings against the environment, resolve the automatic ones, and load any warm start's inputs."""
    start, fixed_by_start = load_starting_policy(request)
    given = {**request.settings, **_implied_by_changes(request), **fixed_by_start}
    if given.get("init") is None:
        _refuse_warm_start_settings(given)
    given["demos"] = tuple(
        str(Path(name).resolve()) if Path(name).exists() else name for name in given.get("demos", ())
    )

    source = request.env_source()
    probe = probe_env(
        source, needs_eval_env=bool(given.get("eval_every")), look_for_masks=given.get("masks") is not False
    )
    if start is not None:
        start = start.for_spaces(probe.obs, probe.action, source.name)
    spec = _policy_spec(request, start, source, probe)

    config = defaults.resolve(given, source, spec, probe.fixed_envs)
    if config.ray is not None:
        import_extra("offbeat.sampling.cluster", "ray").check_reachable(config.ray)
    demos = None
    if start is not None and config.demos:
        demos = request.read_once("demos", lambda: _read_demos(config, spec))
    if start is not None and config.warmup_steps >= config.steps:
        notify(f"All {config.steps:,} steps go to the warm-up, so the actor will not change in this run.")

    record = {
        "policy": spec.to_json(),
        "largest_entropy": None if spec.action.n_continuous else max_entropy(spec.action),
    }
    return Setup(config, partial(PPOTrainer, config, source, spec, start, demos), source, record)


def _implied_by_changes(request: BuildRequest) -> dict[str, Any]:
    """The stored settings that must give way to what `resume` was asked to change."""
    implied: dict[str, Any] = {}
    if "ray" in request.changed and "workers" not in request.changed:
        implied["workers"] = None
    if "steps" in request.changed:
        implied["stop_at_return"] = None  # or a run that had reached it would never go on
    if "device" in request.changed and request.settings["device"] != "cpu":
        implied["engine"] = "torch"
    return implied


def _refuse_warm_start_settings(given: Mapping[str, Any]) -> None:
    without_warm_start = settings.resolve_config(WarmStartConfig, defaults.NO_WARM_START)
    for name, value in vars(without_warm_start).items():
        if given.get(name, value) != value:
            raise InputError(f"{name} applies only to a run that starts from a policy. Add --init, or leave it out.")


def _policy_spec(request: BuildRequest, start: Policy | None, source: EnvSource, probe: EnvProbe) -> PolicySpec:
    """The resumed run's architecture, the starting policy's, or a new one from the settings."""
    given, encoder = request.settings, request.inputs.get("encoder")
    if request.resumed is not None:
        spec = load_saved_spec(request.resumed, encoder)
        spec.check_fits(probe.obs, probe.action, source.name)
        return spec
    check_explorable(probe.action)
    if start is None:
        spec = new_spec(given, probe.obs, probe.action, is_atari=source.is_atari)
        spec = with_custom_encoder(spec, encoder, given.get("seed", PPOConfig.seed))
    else:
        spec = replace(start.spec, is_inferred=False)
    return with_masks(spec, given.get("masks"), probe.has_masks, source.name)


def _read_demos(config: PPOConfig, spec: PolicySpec) -> OfflineDataset:
    """Read `config.demos`. Each is a data file, or a cloning run that gives its data, columns, split and weights."""
    from offbeat.data.demos.reading import read_demonstrations  # only now, so that other runs start sooner

    paths, demo_config = [], DemoConfig(validation=0)
    for name in config.demos:
        folder = RunFolder(Path(name))
        if folder.config.is_file():
            paths += folder.data_paths()
            stored = folder.read_config()["settings"]
            names = stored.keys() & {field.name for field in fields(DemoConfig)}
            demo_config = settings.parse_config(DemoConfig, {name: stored[name] for name in names})
        else:
            paths.append(name)
    return read_demonstrations(paths, demo_config, (spec.obs, spec.action), spec, reads_masks=spec.uses_masks)


METHOD = Method(
    config=PPOConfig,
    inputs=("env", "encoder"),
    resume_options=("env", "encoder", "workers", "ray"),
    build=build,
    report=REPORT,
)
