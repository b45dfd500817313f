"""PPO's settings. `offbeat.ppo.defaults` has the rules for the automatic ones."""

from dataclasses import dataclass
from typing import Literal

from offbeat.mismatch.config import Correction
from offbeat.policies.config import NetworkConfig
from offbeat.sampling.config import WorkerConfig
from offbeat.settings import automatic, setting
from offbeat.training.config import CriticConfig, OnlineConfig


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(WorkerConfig):
    envs: int = automatic("parallel copies of the environment (default: 8 or 16, by --steps)", at_least=1)
    lag: int = setting(0, "let workers act on weights up to this many updates old, while the learner works", at_least=0)
    correction: Correction = automatic("importance weight for lagged rollouts (default: token_tis, with --lag)")
    C: float = setting(2.0, "upper bound on the importance weight", at_least=1)
    vtrace: bool = setting(False, "with --lag, estimate advantages and value targets by V-trace instead of GAE")


@dataclass(frozen=True, kw_only=True)
class WarmStartConfig:
    init: str | None = setting(None, "cloned or PPO policy to start from", placeholder="RUN")
    warmup_steps: int = automatic(
        "with --init, steps in which only the critic learns (default: by --steps)", at_least=0
    )
    min_noise: float = setting(
        0.3,
        "with --init, minimum starting exploration: the standard deviation of a Box action, and the share of a "
        "discrete action's maximum entropy",
        at_least=0,
    )
    kl_coef: float = setting(0.1, "with --init, initial coefficient of the KL from the starting policy", at_least=0)
    hold_steps: int = automatic(
        "with --init, steps over which --kl-coef and --demo-coef decay to 0 (default: a quarter of the run)", at_least=0
    )
    averaged_updates: int = automatic(
        "with --init, save a moving average of the actor over this many updates (default: by --steps)", at_least=1
    )
    demos: tuple[str, ...] = setting(
        (), "with --init, demonstrations to keep imitating: files, or a cloning run", placeholder="DATA"
    )
    demo_coef: float = setting(0.1, "with --demos, initial coefficient of the behaviour cloning loss", at_least=0)


@dataclass(frozen=True, kw_only=True)
class PPOConfig(OnlineConfig, CriticConfig, NetworkConfig, WarmStartConfig, SamplingConfig):
    algo: Literal["ppo"] = setting("ppo", "the algorithm")

    log_std: float = setting(-0.5, "initial log standard deviation of a Box action", at_least=-20, at_most=20)
    actor_gain: float = setting(0.01, "orthogonal initialisation gain of the actor's output layer", at_least=0)
    critic_gain: float = setting(1.0, "orthogonal initialisation gain of the critic's output layer", at_least=0)
    scale_rewards: bool = setting(True, "divide rewards by the running standard deviation of the return")
    centre_rewards: bool = setting(True, "until an episode terminates, shift the values to a mean TD error of 0")

    rollout_steps: int = automatic("steps of each environment between updates (default: by --steps)", at_least=1)
    epochs: int = automatic("passes over each rollout (default: 10, or 4 with images)", at_least=1)
    minibatch_size: int = automatic(
        "maximum transitions in a gradient step (default: by the rollout's size)", at_least=1
    )
    learning_rate: float = automatic("the actor's learning rate, for Adam (default: by --steps)", at_least=0)
    critic_learning_rate: float = automatic(
        "the critic's learning rate (default: --learning-rate if you give it, else by --steps)", at_least=0
    )
    anneal: bool = setting(True, "decay both learning rates linearly to 0 over the run")
    gamma: float = automatic("discount factor (default: by the action space and --steps)", at_least=0, at_most=1)
    gae_lambda: float = setting(0.95, "lambda of generalised advantage estimation", at_least=0, at_most=1)
    time_baseline: bool = automatic(
        "until an episode terminates early, subtract the copies' mean advantage at each step (default: from 500k steps)"
    )
    normalise_advantages: bool = setting(True, "standardise the advantages of each rollout")
    clip: float = setting(0.2, "clip range of the probability ratio, PPO's epsilon", above=0)
    entropy_coef: float = automatic("initial coefficient of the entropy bonus (default: by the actions)", at_least=0)
    final_entropy_coef: float = automatic(
        "what that decays to (default: --entropy-coef if you give it, else 0.01 if discrete, else 0)", at_least=0
    )
    bound_coef: float = setting(1.0, "coefficient of the penalty on a mean beyond a Box action's bounds", at_least=0)
    value_coef: float = setting(0.5, "coefficient of the value loss", at_least=0)
    target_kl: float | None = setting(0.02, "stop the actor's epochs early at 1.5 times this KL, or none", above=0)
    desired_kl: float | None = setting(
        None, "adapt the actor's learning rate to hold this KL, as rsl_rl does, instead of stopping early", above=0
    )
    max_grad_norm: float = setting(0.5, "clip the actor's gradient to this norm", above=0)
    critic_max_grad_norm: float = automatic(
        "clip the critic's gradient to this norm (default: --max-grad-norm)", above=0
    )
