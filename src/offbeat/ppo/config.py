"""PPO's settings. None means that `offbeat.ppo.defaults` chooses, or that the feature is off."""

from dataclasses import dataclass
from typing import Literal

from offbeat.mismatch.config import Correction
from offbeat.policies.config import NetworkConfig
from offbeat.runs.config import ControlConfig
from offbeat.settings import setting


@dataclass(frozen=True, kw_only=True)
class PPOConfig(ControlConfig, NetworkConfig):
    steps: int = setting(100_000, "transitions to collect, summed over environments", at_least=1)
    stop_at_return: float | None = setting(None, "stop once the last 20 episodes average this")

    envs: int | None = setting(None, "copies of the environment (default: by the budget)", at_least=1)
    workers: int | None = setting(
        None, "processes that run them, or 0 for this one (default: the cores, where that pays)", at_least=0
    )
    ray: str | None = setting(
        None, "run the workers on the Ray cluster at HOST:PORT or auto, or on a local one", placeholder="ADDRESS"
    )
    lag: int = setting(0, "workers act on weights up to this many updates old, while the learner works", at_least=0)
    correction: Correction | None = setting(None, "the importance weight for that (default: token_tis, with a lag)")
    C: float = setting(2.0, "the upper bound on the importance weight", at_least=1)
    vtrace: bool = setting(False, "with a lag, estimate advantages and value targets by V-trace instead of GAE")
    engine: Literal["auto", "fused", "torch"] = setting("auto", "compiled gradients, or autograd")

    log_std: float = setting(-0.5, "first log standard deviation of a Box action", at_least=-20, at_most=20)
    actor_gain: float = setting(0.01, "scale of the actor's first output weights", at_least=0)
    critic_gain: float = setting(1.0, "scale of the critic's first output weights", at_least=0)
    scale_rewards: bool = setting(True, "divide rewards by the running deviation of the return")

    rollout_steps: int | None = setting(
        None, "steps of each environment between updates (default: by the budget)", at_least=1
    )
    epochs: int | None = setting(None, "passes over each rollout (default: 10, or 4 with images)", at_least=1)
    minibatch_size: int | None = setting(
        None, "most rows in a gradient step (default: by the rollout's size)", at_least=1
    )
    learning_rate: float | None = setting(None, "the actor's Adam rate (default: by the budget)", at_least=0)
    critic_learning_rate: float | None = setting(
        None, "the critic's (default: by the budget, or as the actor's)", at_least=0
    )
    anneal: bool = setting(True, "lower both rates linearly to 0 over the run")
    gamma: float | None = setting(None, "discount (default: by the action space and the budget)", at_least=0, at_most=1)
    gae_lambda: float = setting(0.95, "trace decay of the advantages", at_least=0, at_most=1)
    normalise_advantages: bool = setting(True, "standardise advantages, once a rollout")
    clip: float = setting(0.2, "how far the probability ratio may profitably move from 1", above=0)
    entropy_coef: float | None = setting(None, "entropy bonus (default: by the action space)", at_least=0)
    value_coef: float = setting(0.5, "weight of the squared value error", at_least=0)
    target_kl: float | None = setting(0.02, "stop the actor's update at 1.5 times this KL, or none", above=0)
    max_grad_norm: float = setting(0.5, "the actor's gradient is clipped to this norm", above=0)
    critic_max_grad_norm: float | None = setting(None, "the critic's (default: the actor's)", above=0)

    init: str | None = setting(None, "a cloned or PPO policy to start from", placeholder="RUN")
    warmup_steps: int | None = setting(
        None, "with init: steps in which only the critic learns (default: by the budget)", at_least=0
    )
    min_noise: float = setting(
        0.3, "with init: least first deviation of a Box action, and share of a choice's largest entropy", at_least=0
    )
    kl_coef: float = setting(0.1, "with init: first weight of the KL from the starting policy", at_least=0)
    hold_steps: int | None = setting(
        None, "with init: steps over which that KL and the demos fade (default: by the budget)", at_least=0
    )
    averaged_updates: int | None = setting(
        None, "with init: the saved actor is a running mean over this many updates (default: by the budget)", at_least=1
    )
    demos: tuple[str, ...] = setting(
        (), "with init: data to keep imitating, or a cloning run for its own", placeholder="DATA"
    )
    demo_coef: float = setting(0.1, "with demos: first weight of their log-likelihood", at_least=0)

    eval_every: int | None = setting(
        None, "evaluate at this interval, keeping the best (default: 0, never)", at_least=0
    )
    eval_episodes: int = setting(10, "episodes in each such evaluation", at_least=1)
    info_keys: tuple[str, ...] = setting((), "numbers in the environment's info to log")
