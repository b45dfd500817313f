"""Evaluation during training, which keeps the best policy beside the last."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from offbeat.envs.sources import EnvSource
from offbeat.runs.folder import RunFolder
from offbeat.sampling.evaluation import ActingPolicy, Evaluation, evaluate_policy
from offbeat.seeds import Stream, env_seed
from offbeat.storage import load_tensors


class Saveable(Protocol):
    def save(self, path: Path, provenance: Mapping[str, Any]) -> None: ...


def selection_score(policy: ActingPolicy, source: EnvSource, episodes: int, seed: int) -> Evaluation:
    """On seeds that neither training nor `offbeat eval` uses."""
    return evaluate_policy(policy, source, episodes, env_seed(seed, Stream.SELECTION_ENVS))


def keep_if_best(policy: Saveable, folder: RunFolder, result: Evaluation, steps: int) -> dict[str, float]:
    """Returns the evaluation's metrics."""
    # The file holds its own score, so no crash can leave the two at odds.
    best = load_tensors(folder.best)[1]["provenance"]["eval_return"] if folder.best.exists() else -math.inf
    if result.mean_return >= best:
        policy.save(folder.best, {"steps": steps, "eval_return": result.mean_return})
    return metrics_of(result)


def metrics_of(result: Evaluation) -> dict[str, float]:
    success = {} if result.success_rate is None else {"eval_success_rate": result.success_rate}
    return {"eval_return": result.mean_return, **success}
