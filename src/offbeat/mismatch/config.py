"""The names of the importance-sampling corrections, and the settings of `offbeat bias`."""

from dataclasses import dataclass
from typing import Literal

from offbeat.settings import setting

Correction = Literal["none", "token", "token_tis", "seq", "seq_tis", "token_mask", "seq_mask", "geometric", "prefix"]


@dataclass(frozen=True, kw_only=True)
class BiasConfig:
    """A sequence policy and a reward, small enough that every sequence can be enumerated."""

    vocabulary: int = setting(3, "vocabulary size, V", at_least=2)
    length: int = setting(6, "sequence length in tokens, T", at_least=1)
    policy: Literal["position", "prefix"] = setting(
        "prefix", "whether a token's logits depend only on its position, or on its whole prefix"
    )
    reward: Literal["additive", "all_or_nothing"] = setting(
        "additive", "a sequence's reward: the fraction of its tokens that are correct, or 1 only if all are"
    )
    mismatch: float = setting(
        0.3, "standard deviation of the noise between the trainer's and the sampler's logits", at_least=0, at_most=5
    )
    C: float = setting(2.0, "threshold above which an importance weight is truncated or masked", at_least=1)
    geometric_bound: float | None = setting(
        None,
        "in every mode, reject a sequence whose geometric mean weight is above this or below its inverse",
        at_least=1,
    )
    off_policy_threshold: float | None = setting(
        None, "in every mode, reject a sequence with a negative advantage whose mean -log w is above this", at_least=0
    )
    batch: int = setting(64, "batch size: sequences averaged in one gradient estimate", at_least=1)
    baseline: float = setting(0.0, "constant baseline subtracted from the reward")
    seed: int = setting(0, "random seed for the logits", at_least=0)
