"""The settings that `train`'s algorithms share."""

from dataclasses import dataclass
from typing import Literal

from offbeat.runs.config import EnvConfig
from offbeat.settings import automatic, setting


@dataclass(frozen=True, kw_only=True)
class FinalEvaluationConfig(EnvConfig):
    final_episodes: int = setting(
        100, "most episodes in the saved policy's evaluation, within about 5% of --steps; 0 is none", at_least=0
    )


@dataclass(frozen=True, kw_only=True)
class OnlineConfig(FinalEvaluationConfig):
    steps: int = automatic(
        "transitions to collect, summed over environments (default: 100k, or more for many copies)", at_least=1
    )
    stop_at_return: float | None = setting(None, "stop once the last 20 episodes average this return")
    engine: Literal["auto", "fused", "torch"] = setting(
        "auto", "compute gradients with compiled Numba kernels (fused) or with autograd (torch)"
    )
    on_device: bool = automatic(
        "keep the data on the device of a torch or JAX simulator (default: wherever the torch engine can)"
    )
    eval_every: int = setting(0, "evaluate after every so many steps, keeping the best policy; 0 is never", at_least=0)
    eval_episodes: int = setting(10, "episodes in each evaluation", at_least=1)
    info_keys: tuple[str, ...] = setting((), "keys of numbers in the environment's info to log")


@dataclass(frozen=True, kw_only=True)
class CriticConfig:
    """For the algorithms whose critic is apart from the actor."""

    cost_limit: float | None = setting(None, "hold the mean of an episode's summed info['cost'] under this", at_least=0)
    critic_keys: tuple[str, ...] = setting((), "keys of a Dict observation that only the critic sees")
