"""DQN's entry in the registry: its defaults, exploration and engines."""

from functools import partial
from typing import Any

import numpy as np

from offbeat.dqn.config import DQNConfig
from offbeat.dqn.losses import STATS
from offbeat.offpolicy.building import Recipe, build
from offbeat.offpolicy.engine import Algorithm, Engine, initial_mlp_weights
from offbeat.offpolicy.report import method_report
from offbeat.policies.q_values import epsilon_greedy_noise
from offbeat.policies.spec import PolicySpec
from offbeat.reporting.method_report import ChartText
from offbeat.storage import Tensors
from offbeat.training.method import Method, Range
from offbeat.training.placement import Given

# Features and options together. Up to here, a narrower network learns as much in a third of the time.
MAX_INPUTS_FOR_NARROW_NETWORK = 32

_CHARTS = {"td_loss": ChartText("TD loss", "Half the squared error of the Q-values, in scaled rewards.")}


def _defaults(given: Given, spec: PolicySpec) -> dict[str, Any]:
    is_small = spec.encoded_width + spec.action.width <= MAX_INPUTS_FOR_NARROW_NETWORK
    return {
        "hidden": (128, 128) if is_small else (256, 256),
        "noise_hold": 100,
        "n_step": 1 if given.get("her") else 3,
        "exploration_steps": 0 if given.get("init") else given["steps"] // 5,
    }


def epsilon_at(config: DQNConfig, steps: int) -> float:
    """The share of random actions after so many steps."""
    if steps < config.learning_starts and config.init is None:
        return 1.0
    remaining = max(0.0, 1 - steps / config.exploration_steps) if config.exploration_steps else 0.0
    return config.epsilon + (1 - config.epsilon) * remaining


def make_engine(config: DQNConfig, spec: PolicySpec, state: Tensors, updates: int) -> Engine:
    """The imports are local, so that a fused run never loads torch."""
    if config.engine == "torch":
        from offbeat.dqn.torch_engine import TorchEngine

        return TorchEngine(config, spec, state, updates)
    from offbeat.dqn.fused_engine import FusedEngine

    return FusedEngine(config, spec, state)


def _draw_noise(
    config: DQNConfig, spec: PolicySpec, steps: int, shape: tuple[int, int], rng: np.random.Generator
) -> np.ndarray:
    return epsilon_greedy_noise(epsilon_at(config, steps), (*shape, len(spec.action.choice_sizes)), rng)


RECIPE = Recipe(
    name="dqn",
    config=DQNConfig,
    algorithm=Algorithm(
        stats=STATS,
        initial_weights=lambda config, spec, rng: initial_mlp_weights(spec, rng),
        make_engine=make_engine,
        draw_noise=_draw_noise,
    ),
    head="q_values",
    architecture=("hidden",),
    usual_update_ratio=0.5,
    defaults=_defaults,
)
METHOD = Method(
    config=DQNConfig,
    inputs=("env", "encoder"),
    resume_options=("env", "encoder", "workers", "ray"),
    build=partial(build, RECIPE),
    memory_settings="--replay-size or --batch-size",
    report=method_report("DQN", _CHARTS, exploration_advice="more --exploration-steps"),
    search_space=lambda spec: {
        "learning_rate": Range(2e-4, 3e-3, log=True),
        "gamma": (0.9, 0.95, 0.98, 0.99, 0.995),
        "n_step": (1, 3, 5),
        "tau": Range(0.003, 0.05, log=True),
        "epsilon": Range(0.01, 0.2, log=True),
        "noise_hold": (1, 10, 100),
    },
)
