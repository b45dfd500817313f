"""Dreamer's settings. None means that `offbeat.dreamer.defaults` chooses, or that the feature is off."""

from dataclasses import dataclass
from typing import Literal

from offbeat.runs.config import ControlConfig
from offbeat.settings import setting

SizeName = Literal["nano", "micro", "mini", "1m", "12m", "25m", "50m", "100m", "200m", "400m"]


@dataclass(frozen=True, kw_only=True)
class DreamConfig(ControlConfig):
    steps: int | None = setting(
        None, "transitions to collect, counting every repeat (default: 30k, or none after --updates)", at_least=0
    )
    preset: Literal["cpu", "paper"] | None = setting(None, "the defaults of what follows (default: by the device)")

    envs: int | None = setting(None, "copies of the environment", at_least=1)
    action_repeat: int = setting(1, "hold each action for this many transitions", at_least=1)
    masks: bool | None = setting(None, "obey action masks (default: if there are any)")
    normalise_obs: bool = setting(True, "rescale observed numbers that are tiny, huge or far from 0")
    scale_rewards: bool = setting(True, "rescale rewards that are all tiny, or huge")
    precision: Literal["fp32", "bf16"] | None = setting(None, "of the matrix products (default: by the device)")
    compile: bool | None = setting(None, "use torch.compile (default: where the run is long enough to repay it)")

    size: SizeName | None = setting(None, "of the networks")
    categoricals: int | None = setting(None, "variables in the latent (default: by the size)", at_least=1)
    classes: int | None = setting(None, "values of each (default: by the size)", at_least=2, at_most=256)
    image_size: int | None = setting(None, "larger images are scaled down to this: 16, 32 or 64")

    batch_size: int | None = setting(None, "sequences in an update", at_least=1)
    batch_length: int | None = setting(None, "rows in each", at_least=2)
    imagine_every: int | None = setting(None, "imagine from one row in this many", at_least=1, is_internal=True)
    paired_dreams: bool | None = setting(
        None, "imagine twice from each, with mirrored noise on the actions", is_internal=True
    )
    horizon: int = setting(15, "steps to imagine", at_least=1)
    train_ratio: float | None = setting(None, "rows replayed for each action chosen", at_least=0)
    learning_starts: int | None = setting(None, "rows to collect before the first update", at_least=0)
    replay_size: int | None = setting(None, "most rows to keep (default: all, up to the preset's limit)", at_least=1)
    learning_rate: float | None = setting(None, "LaProp's rate", at_least=0)
    warmup_updates: int | None = setting(None, "the rate rises from 0 over this many updates", at_least=0)
    anneal: bool | None = setting(None, "and falls to 0 over the run's second half (default: by the preset)")
    gamma: float = setting(1 - 1 / 333, "discount", above=0, at_most=1)
    return_lambda: float = setting(0.95, "trace decay of the returns", at_least=0, at_most=1)
    entropy_coef: float = setting(3e-4, "entropy bonus", at_least=0)
    barrier_coef: float | None = setting(
        None, "weight of a log barrier against ruling out a discrete action", at_least=0, is_internal=True
    )
    vector_weight: float | None = setting(
        None, "weight of the squared error on an observation's real numbers", at_least=0, is_internal=True
    )
    free_nats: float = setting(1.0, "a step's KL under this is not reduced further", at_least=0)

    explore: Literal["none", "bonus", "pure"] = setting(
        "none", "add the ensemble's disagreement to the reward, or collect with an explorer that seeks only that"
    )
    ensemble_size: int = setting(8, "networks whose disagreement is the intrinsic reward", at_least=2)
    intrinsic_scale: float = setting(1.0, "factor on that disagreement", at_least=0)
    explorer_gamma: float | None = setting(
        None, "for pure: the explorer's own discount", above=0, at_most=1, is_internal=True
    )
    explorer_barrier: float | None = setting(
        None, "and the weight of its barrier against ruling an action out", at_least=0, is_internal=True
    )
    frontier_share: float | None = setting(
        None,
        "when exploring: the share of replayed sequences that end where the ensemble disagrees",
        at_least=0,
        at_most=1,
        is_internal=True,
    )
    centre_intrinsic: bool | None = setting(None, "subtract its mean over the batch (default: for bonus)")

    init: str | None = setting(None, "a dream run whose world model and replay to start from", placeholder="RUN")
    relabel: str | None = setting(
        None, "with init: a new task's rewards, from batches of (obs, action, next_obs)", placeholder="FILE.py:FN"
    )
    updates: int = setting(0, "with init: updates on the replay, before any new step", at_least=0)

    log_every: int | None = setting(None, "steps between rows of metrics (default: by the budget)", at_least=1)
    eval_every: int | None = setting(
        None,
        "evaluate at this interval, keeping the best (default: for pure, a tenth of the run; 0 for never)",
        at_least=0,
    )
    eval_episodes: int | None = setting(None, "episodes in each (default: 10, or 2 if it is automatic)", at_least=1)
