"""The problem that `offbeat bias` solves."""

from dataclasses import dataclass
from typing import Literal

from offbeat.settings import setting

Correction = Literal["none", "token", "token_tis", "seq", "seq_tis", "token_mask", "seq_mask", "geometric", "prefix"]


@dataclass(frozen=True, kw_only=True)
class BiasConfig:
    vocabulary: int = setting(3, "tokens to choose from, V", at_least=2)
    length: int = setting(6, "tokens in a sequence, T", at_least=1)
    policy: Literal["position", "prefix"] = setting("prefix", "a row of logits for each position, or each prefix")
    reward: Literal["additive", "all_or_nothing"] = setting("additive", "the share of right tokens, or 1 if all are")
    mismatch: float = setting(0.3, "deviation of the noise on the sampler's logits", at_least=0, at_most=5)
    C: float = setting(2.0, "the upper bound on a weight", at_least=1)
    batch: int = setting(64, "sequences averaged in one estimate", at_least=1)
    baseline: float = setting(0.0, "subtracted from the reward")
    seed: int = setting(0, "draws the logits", at_least=0)
