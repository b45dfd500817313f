"""DQN's settings."""

from dataclasses import dataclass
from typing import Literal

from offbeat.offpolicy.config import OffPolicyConfig
from offbeat.policies.config import MASKS_HELP
from offbeat.settings import automatic, setting


@dataclass(frozen=True, kw_only=True)
class DQNConfig(OffPolicyConfig):
    algo: Literal["dqn"] = setting("dqn", "the algorithm")
    epsilon: float = setting(0.05, "share of random actions after --exploration-steps", at_least=0, at_most=1)
    exploration_steps: int = automatic(
        "steps over which that share falls from 1 (default: a fifth of the run, or 0 with --init)", at_least=0
    )
    masks: bool | None = setting(None, MASKS_HELP)
