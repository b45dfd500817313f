"""SAC's entry in the registry: its defaults, initial weights, exploration and engines."""

from functools import partial
from typing import Any

import numpy as np

from offbeat.offpolicy.building import Recipe, build
from offbeat.offpolicy.engine import Algorithm, Engine, initial_mlp_weights
from offbeat.offpolicy.report import method_report
from offbeat.policies.spec import PolicySpec
from offbeat.policies.squashed_gaussian import log_std_output
from offbeat.reporting.method_report import ChartText
from offbeat.sac.config import SACConfig
from offbeat.sac.losses import LOG_TEMPERATURE, STATS
from offbeat.storage import Tensors
from offbeat.training.method import Method, Range
from offbeat.training.placement import Given

# Through tanh, a Gaussian of this standard deviation is nearly uniform, so the first actions need no special case.
INITIAL_STD = 0.9
# Features and action dimensions together. Up to here, narrower critics learn as much in a third of the time.
MAX_INPUTS_FOR_NARROW_CRITICS = 8

_CHARTS = {
    "critic_loss": ChartText("Critic loss", "Cross-entropy with the target distribution of the return."),
    "temperature": ChartText("Temperature", "The coefficient of the entropy bonus, in scaled rewards."),
    "entropy": ChartText("Entropy", "The temperature is learned so as to hold it at its target."),
    "clipped_mass": ChartText("Clipped probability", "The share of the target distribution beyond the critics' range."),
}


def _defaults(given: Given, spec: PolicySpec) -> dict[str, Any]:
    is_small = spec.encoded_width + spec.action.width <= MAX_INPUTS_FOR_NARROW_CRITICS
    return {
        "hidden": (128, 128),
        "critic_hidden": (128, 128) if is_small else (256, 256),
        "atoms": SACConfig.atoms,
        "noise_hold": 16,
        "n_step": 1 if given.get("her") else None,
    }


def initial_weights(config: SACConfig, spec: PolicySpec, rng: np.random.Generator) -> Tensors:
    weights = initial_mlp_weights(spec, rng)
    weights[f"actor.layers.{len(spec.hidden)}.bias"][spec.action.width :] = log_std_output(INITIAL_STD)
    return weights | {LOG_TEMPERATURE: np.log([config.temperature], dtype=np.float32)}


def make_engine(config: SACConfig, spec: PolicySpec, state: Tensors, updates: int) -> Engine:
    """The imports are local, so that a fused run never loads torch."""
    if config.engine == "torch":
        from offbeat.sac.torch_engine import TorchEngine

        return TorchEngine(config, spec, state, updates)
    from offbeat.sac.fused_engine import FusedEngine

    return FusedEngine(config, spec, state)


def _make_device_learner(config: SACConfig, spec: PolicySpec, algorithm: Algorithm, saved: Tensors | None) -> Any:
    from offbeat.sac.device_learner import DeviceSAC

    return DeviceSAC(config, spec, algorithm, saved)


def _draw_noise(
    config: SACConfig, spec: PolicySpec, steps: int, shape: tuple[int, int], rng: np.random.Generator
) -> np.ndarray:
    return rng.standard_normal((*shape, spec.action.width), np.float32)


RECIPE = Recipe(
    name="sac",
    config=SACConfig,
    algorithm=Algorithm(stats=STATS, initial_weights=initial_weights, make_engine=make_engine, draw_noise=_draw_noise),
    head="squashed_gaussian",
    architecture=("hidden", "critic_hidden", "atoms"),
    usual_update_ratio=1.0,
    defaults=_defaults,
    make_device_learner=_make_device_learner,
)
METHOD = Method(
    config=SACConfig,
    inputs=("env", "encoder"),
    resume_options=("env", "encoder", "workers", "ray"),
    build=partial(build, RECIPE),
    memory_settings="--replay-size or --batch-size",
    report=method_report("SAC", _CHARTS, exploration_advice="a larger --target-entropy"),
    search_space=lambda spec: {
        "learning_rate": Range(2e-4, 3e-3, log=True),
        "gamma": (0.9, 0.95, 0.98, 0.99, 0.995),
        "n_step": (1, 3, 5),
        "tau": Range(0.003, 0.05, log=True),
        "target_entropy": Range(-2.0, 0.3),
        "noise_hold": (1, 4, 16, 64),
    },
)
