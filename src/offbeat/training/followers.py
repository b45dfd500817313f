"""What the ranks of one run tell each other besides gradients, and the loop of those that write nothing."""

import contextlib
import hashlib
import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from offbeat.errors import InputError
from offbeat.ranks import Ranks
from offbeat.runs.config import RunConfig
from offbeat.runs.folder import RunFolder
from offbeat.runs.metrics import Metrics
from offbeat.runs.result import Result
from offbeat.training.callback import Callback, LiveRun, asks_to_stop, takes_run
from offbeat.training.trainer import RunContext, Trainer, TrainerFactory

# They may differ between machines.
_LOCAL_SETTINGS = ("device", "workers", "env_kwargs")


def check_same_settings(config: RunConfig, ranks: Ranks) -> None:
    if ranks.count == 1:
        return
    own = {
        name: hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()
        for name, value in asdict(config).items()
        if name not in _LOCAL_SETTINGS
    }
    own["device"] = config.device.split(":")[0]
    first, *others = ranks.gather(own)
    if different := [name for name in first if any(other.get(name) != first[name] for other in others)]:
        raise InputError(
            f"Under torchrun all ranks train one policy together, but they differ in {', '.join(different)}. Give "
            "each the same settings: their environments are seeded apart. For separate runs, start separate commands."
        )
    if own["device"] == "cuda":
        import torch

        cards = ranks.gather(str(torch.cuda.get_device_properties(torch.device(config.device)).uuid))
        if len(set(cards)) < len(cards):
            raise InputError(
                'Several ranks are on one card. Start at most one for each, and give "cuda" without a number, to '
                "offbeat and to the simulator: it means each rank's own card."
            )


def check_same_weights(weights: Mapping[str, np.ndarray], ranks: Ranks) -> None:
    """Ranks sum their gradients and never exchange weights, so they must start from the same."""
    if ranks.count > 1:
        checksums = [zlib.crc32(values.tobytes()) for values in weights.values()]
        if any(theirs != checksums for theirs in ranks.gather(checksums)):
            raise InputError(
                "The ranks start from different weights. Give every machine the same files, and pass an encoder as a "
                "class or factory, which offbeat seeds, or call torch.manual_seed(0) before making it."
            )


def agree_to_save(context: RunContext, *, wants_to: bool) -> bool:
    """Return `wants_to`. If that is true on the first rank, all bring it their shards."""
    if context.shards is not None and context.ranks.gather(wants_to)[0]:
        context.shards.gather()
    return wants_to


def agree_to_stop(context: RunContext, *, wants_to: bool) -> bool:
    """Whether any rank's callback has asked to stop. A signal that any rank has had is raised on all."""
    ranks, interrupts = context.ranks, context.interrupts
    if ranks.count == 1:
        return wants_to
    votes = ranks.sum([wants_to, *(interrupts.pending == number for number in range(32))])
    if votes.any() and context.shards is not None:
        context.shards.gather()
    if votes[1:].any():
        interrupts.pending = int(votes[1:].argmax())
        interrupts.raise_pending()
    return bool(votes[0])


def share_result(result: Result | None, ranks: Ranks) -> Result:
    """Rank 0's result, on every rank. Once it returns, the run's files are complete."""
    fields = ranks.gather(result and vars(result))[0]
    return result or Result(**fields | {"run": Path(fields["run"]), "runs": (), "ci95": _pair(fields["ci95"])})


def follow(
    make_trainer: TrainerFactory,
    folder: RunFolder,
    metadata: Mapping[str, Any],
    callback: Callback | None,
    ranks: Ranks,
) -> Result:
    """Train beside rank 0, which alone logs, evaluates and saves. A callback runs here too, to reach these copies."""
    with contextlib.ExitStack() as resources:
        context = RunContext(folder, resources, show_progress=False, ranks=ranks, metadata=metadata)
        trainer = make_trainer(context, folder.read_checkpoint())
        with context.interrupts.held(), contextlib.closing(trainer.train()) as iterations:
            for _ in iterations:
                agree_to_save(context, wants_to=False)
                row = ranks.gather(None)[0] if callback else None
                trainer.metrics()  # which clears them
                wants_to = row is not None and callback is not None and _call(callback, row, trainer, folder)
                if agree_to_stop(context, wants_to=wants_to):
                    break
    return share_result(None, ranks)


def _call(callback: Any, row: Metrics, trainer: Trainer, folder: RunFolder) -> bool:
    return asks_to_stop(callback(row, LiveRun(trainer, folder.path, {})) if takes_run(callback) else callback(row))


def _pair(values: list[float] | None) -> tuple[float, ...] | None:
    return None if values is None else tuple(values)
