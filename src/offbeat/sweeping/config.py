"""A sweep's own settings."""

from dataclasses import dataclass

from offbeat.settings import setting


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    trials: int = setting(16, "sets of settings to try, of which the first is the defaults", at_least=1, at_most=10_000)
    finalists: int = setting(2, "best trials to run again on fresh seeds, beside the defaults", at_least=1)
    final_seeds: int = setting(3, "fresh seeds for each finalist", at_least=2, at_most=1000)
    prune: bool = setting(True, "stop a trial early if its return is well below the others'")
    parallel: int | None = setting(None, "runs at once (default: one for each core, or CPU of the cluster)", at_least=1)
    ray: str | None = setting(
        None, "run the trials on the Ray cluster at HOST:PORT or auto, or on a local one", placeholder="ADDRESS"
    )
