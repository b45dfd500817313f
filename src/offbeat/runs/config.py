"""The settings that every run has, and those of every run that has an environment."""

from dataclasses import dataclass
from typing import Any, Literal

from offbeat.settings import DEFAULT_TIMEOUT, setting


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    seed: int = setting(0, "seed of every random number generator", at_least=0, at_most=2**63 - 1)
    device: str = setting("cpu", "torch device to train on, such as cpu or cuda")
    timeout: float = setting(
        DEFAULT_TIMEOUT, "seconds to wait for a call of the simulator or a reward function; 0 is for ever", at_least=0
    )
    checkpoint_seconds: float = setting(10.0, "minimum seconds between checkpoints", at_least=0)
    tensorboard: bool = setting(False, "also write the metrics as TensorBoard events")
    logger: tuple[Literal["wandb", "mlflow"], ...] = setting(
        (), "also send the settings and metrics to Weights & Biases or MLflow", placeholder="wandb|mlflow"
    )


@dataclass(frozen=True, kw_only=True)
class EnvConfig(RunConfig):
    env_kwargs: dict[str, Any] | None = setting(None, "keyword arguments for the environment")
    max_episode_steps: int | None = setting(None, "truncate episodes at this length", at_least=1)
