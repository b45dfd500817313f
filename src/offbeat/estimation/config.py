"""The settings of `offbeat estimate`."""

from dataclasses import dataclass

from offbeat.data.demos.config import InspectConfig
from offbeat.settings import setting


@dataclass(frozen=True, kw_only=True)
class EstimateConfig(InspectConfig):
    gamma: float = setting(1.0, "discount factor of the return", at_least=0, at_most=1)
    deterministic: bool = setting(True, "evaluate the mode of a saved policy's action distribution, not its samples")
    seed: int = setting(0, "seed of the fits and of the resampling", at_least=0, at_most=2**63 - 1)
