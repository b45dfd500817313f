"""The settings that every kind of run has, and those of every kind that has an environment."""

from dataclasses import dataclass
from typing import Any

from offbeat.settings import USUAL_TIMEOUT, setting


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    seed: int = setting(0, "drives every random stream", at_least=0, at_most=2**63 - 1)
    device: str = setting("cpu", "where torch's networks learn")
    timeout: float = setting(
        USUAL_TIMEOUT, "seconds to wait for a call of the simulator or a reward function; 0 is for ever", at_least=0
    )
    checkpoint_seconds: float = setting(10.0, "least time between checkpoints", at_least=0)
    tensorboard: bool = setting(False, "also write TensorBoard events")


@dataclass(frozen=True, kw_only=True)
class ControlConfig(RunConfig):
    env_kwargs: dict[str, Any] | None = setting(None, "keyword arguments for the environment")
    max_episode_steps: int | None = setting(None, "cut episodes off at this length", at_least=1)
