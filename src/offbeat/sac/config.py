"""SAC's settings."""

import math
from dataclasses import dataclass
from typing import Literal

from offbeat.offpolicy.config import OffPolicyConfig
from offbeat.settings import automatic, setting
from offbeat.training.config import CriticConfig


@dataclass(frozen=True, kw_only=True)
class SACConfig(OffPolicyConfig, CriticConfig):
    algo: Literal["sac"] = setting("sac", "the algorithm")
    critic_hidden: tuple[int, ...] = automatic(
        "widths of a critic's hidden layers (default: by the spaces)", at_least=2
    )
    atoms: int = setting(51, "points in a critic's distribution of the return", at_least=2)
    pessimism: float | None = setting(
        None,
        "1 bootstraps from the lower of the two critics, and 0 from their mean (default: 0.5, and 1 once an episode "
        "has terminated)",
        at_least=0,
        at_most=1,
    )
    actor_every: int = setting(2, "update the actor and the temperature at every so many gradient steps", at_least=1)
    temperature: float = setting(0.01, "initial coefficient of the entropy bonus, which is then learned", above=0)
    target_entropy: float = setting(
        -0.5, "entropy that the temperature aims at, for each dimension of an action in [-1, 1]", at_most=0.6
    )

    def target_entropy_for(self, cost_multiplier: float) -> float:
        """Noise has a cost too, which may alone exceed the limit. So its scale falls as 1 / (1 + multiplier)."""
        return self.target_entropy - math.log1p(cost_multiplier)

    def pessimism_for(self, has_terminations: bool) -> float:
        """An overestimate costs more where one bad action can end the episode."""
        if self.pessimism is not None:
            return self.pessimism
        return 1.0 if has_terminations else 0.5
