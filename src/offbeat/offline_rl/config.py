"""The settings of offline RL."""

from dataclasses import dataclass
from typing import Literal

from offbeat.data.demos.config import InferenceConfig
from offbeat.policies.config import PreprocessingConfig
from offbeat.runs.config import EnvConfig
from offbeat.settings import automatic, setting


@dataclass(frozen=True, kw_only=True)
class OfflineConfig(EnvConfig, PreprocessingConfig, InferenceConfig):
    steps: int = automatic("gradient steps, shared among the stages (default: by the data, up to 120k)", at_least=1)
    deviations: tuple[float, ...] = setting(
        (0.0, 0.2, 0.5, 1.0, 1.6),
        "for continuous actions, each stage's distance from the logger's mean action, in its standard deviations",
        at_least=0,
    )
    thresholds: tuple[float, ...] = setting(
        (0.3, 0.1, 0.04, 0.015),
        "for discrete actions, each stage's least probability of an allowed one, relative to the logger's favourite",
        at_least=0,
        at_most=1,
    )
    validation: float = setting(
        0.2,
        "the share of episodes held out to choose the policy by, unless the data has a split",
        at_least=0,
        at_most=0.5,
    )
    hidden: tuple[int, ...] = automatic("widths of the policy's hidden layers (default: by the spaces)", at_least=2)
    critic_hidden: tuple[int, ...] = automatic(
        "for continuous actions, widths of a critic's hidden layers (default: by the spaces)", at_least=2
    )
    batch_size: int = automatic("transitions in a gradient step (default: 128, or 32 with images)", at_least=2)
    learning_rate: float = automatic(
        "Adam's learning rate, which decays to 0 in each stage (default: 0.001, or less with images)", at_least=0
    )
    gamma: float = setting(0.99, "discount factor in learning", at_least=0, at_most=1)
    n_step: int | None = setting(
        None,
        "rewards in a return before it bootstraps (default: from 5 near the logger to 1 far from it)",
        at_least=1,
        at_most=100,
    )
    tau: float = automatic(
        "share of the weights that an update averages into the target's (default: 0.02, or 0.01 for discrete actions)",
        above=0,
        at_most=1,
    )
    engine: Literal["auto", "fused", "torch"] = setting(
        "auto", "compute gradients with compiled Numba kernels (fused) or with autograd (torch)"
    )
    log_every: int = automatic("steps between rows of metrics (default: a hundredth of --steps)", at_least=1)
    eval_episodes: int = setting(10, "episodes to evaluate on at the end, if there is an environment", at_least=0)
    max_episode_steps: int | None = setting(
        None, "the time limit, or in a continuing log the steps in a return (default: by the data)", at_least=1
    )
