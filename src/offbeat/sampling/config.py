"""The settings for where environments run."""

from dataclasses import dataclass

from offbeat.settings import automatic, setting


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    workers: int | None = automatic(
        "processes that step the environments, or 0 for this one (default: one a core, where that pays)", at_least=0
    )
    """None only on Ray, where the size of the cluster decides."""
    ray: str | None = setting(
        None, "run the workers on the Ray cluster at HOST:PORT or auto, or on a local one", placeholder="ADDRESS"
    )
