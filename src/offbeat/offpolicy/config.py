"""The settings that SAC and DQN share. `offbeat.offpolicy.defaults` has the rules for the automatic ones."""

from dataclasses import dataclass
from typing import Literal

from offbeat.data.demos.config import LogConfig
from offbeat.policies.config import PreprocessingConfig
from offbeat.sampling.config import WorkerConfig
from offbeat.settings import automatic, setting
from offbeat.training.config import OnlineConfig


@dataclass(frozen=True, kw_only=True)
class CollectionConfig(WorkerConfig):
    envs: int = automatic("parallel copies of the environment (default: 4)", at_least=1)
    rollout_steps: int = automatic("steps of each environment between updates (default: 32 in all)", at_least=1)
    noise_hold: int = automatic(
        "hold exploration noise for up to this many steps (default: 16 for SAC, 100 for DQN)", at_least=1, at_most=10**6
    )


@dataclass(frozen=True, kw_only=True)
class ReplayConfig:
    replay_size: int = automatic("observations to keep (default: 1M, or as many as fit in 2 GiB)", at_least=1)
    n_step: int | None = automatic(
        "rewards in a return before it bootstraps (default: 3; 1 with --her, or for SAC until an episode terminates)",
        at_least=1,
        at_most=100,
    )
    her: bool = setting(False, "hindsight experience replay, for a goal environment of Gymnasium-Robotics' kind")
    her_fraction: float = setting(
        0.8, "with --her, the share of each batch whose goal is one that was achieved later", above=0, at_most=1
    )
    demos: tuple[str, ...] = setting(
        (), "logged transitions to keep in the replay buffer: files, or a cloning run", placeholder="DATA"
    )
    demo_fraction: float = setting(0.5, "with --demos, their share of each batch", above=0, at_most=1)


@dataclass(frozen=True, kw_only=True)
class ImitationConfig:
    init: str | None = setting(None, "policy of `clone` or `train` to start from", placeholder="RUN")
    imitation_coef: float = setting(0.1, "with --init, initial coefficient of the loss for imitating it", above=0)
    hold_steps: int = automatic(
        "with --init, steps over which --imitation-coef decays to 0 (default: a quarter of the run)", at_least=0
    )


@dataclass(frozen=True, kw_only=True)
class BonusConfig:
    explore: Literal["none", "bonus"] = setting(
        "none", "bonus: take turns at collecting with an explorer that is also paid for an ensemble's disagreement"
    )
    intrinsic_scale: float = setting(1.0, "with --explore bonus, coefficient of the intrinsic reward", at_least=0)


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(
    OnlineConfig, PreprocessingConfig, LogConfig, BonusConfig, ImitationConfig, ReplayConfig, CollectionConfig
):
    hidden: tuple[int, ...] = automatic("widths of the policy's hidden layers (default: by the spaces)", at_least=2)
    learning_starts: int = automatic(
        "steps of random actions before learning, or with --init of imitating alone (default: by --steps)", at_least=0
    )
    update_ratio: float = automatic("gradient steps for each transition (default: by --steps)", above=0, at_most=1000)
    batch_size: int = automatic("transitions in a gradient step (default: 128, or 32 with images)", at_least=2)
    learning_rate: float = automatic("the learning rate, for Adam (default: 0.001, or less with images)", at_least=0)
    anneal: bool = setting(True, "decay the learning rate linearly to 0 over the run")
    gamma: float = automatic(
        "discount factor (default: 0.99, or with --her by the episodes' length)", at_least=0, at_most=1
    )
    tau: float = setting(0.01, "share of the weights that an update averages into the target's", above=0, at_most=1)

    log_every: int = automatic("steps between rows of metrics (default: 500, or by --steps)", at_least=1)
