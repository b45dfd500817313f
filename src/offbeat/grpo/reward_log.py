"""What reward functions log through TRL's `log_metric` and `log_extra`, and where a run keeps it."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from offbeat import storage
from offbeat.errors import RewardError

COMPLETIONS_FOLDER = "completions"

# A run's own metrics, which a reward function must not overwrite.
_RUN_METRICS = (
    *("steps", "seconds", "collect_seconds", "update_seconds", "mean_return", "return", "success_rate"),
    *("mean_length", "cut_off_share", "entropy", "equal_reward_share"),
    *("policy_loss", "clip_fraction", "reference_kl", "gradient_norm"),
)
_RUN_PREFIXES = ("eval_", "mismatch_", "reward/")


class RewardLog:
    """What the functions log about one batch."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._extras: dict[tuple[str, str], list[Any]] = defaultdict(list)

    def functions_for(self, reward: str) -> dict[str, Callable[..., None]]:
        """The keyword arguments for the reward function of this name."""
        return {"log_metric": partial(self._log_metric, reward), "log_extra": partial(self._log_extra, reward)}

    def metrics(self) -> dict[str, float]:
        """The mean of each. One that is named like a metric of the run's comes under `logged/`."""
        means = {}
        for name, values in self._metrics.items():
            is_taken = name in _RUN_METRICS or name.startswith(_RUN_PREFIXES)
            means[f"logged/{name}" if is_taken else name] = float(np.mean(values))
        return means

    def table(self, usual: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
        """A row for each completion, with the `usual` columns and the logged ones. Empty if none was logged."""
        if not self._extras:
            return []
        columns, count = dict(usual), len(next(iter(usual.values())))
        for (reward, name), values in self._extras.items():
            if len(values) != count:
                raise RewardError(
                    f"The reward function {reward} gave log_extra {len(values)} values of {name!r} for {count} "
                    "completions. Give one for each."
                )
            columns[f"{reward}/{name}" if name in columns else name] = values
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _log_metric(self, reward: str, /, name: str, value: float) -> None:
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            raise RewardError(
                f"The reward function {reward} gave log_metric {value!r:.80} for {name!r}. Give one number."
            ) from None
        if math.isfinite(number):  # the mean of nothing, in a batch to which the metric does not apply
            self._metrics[str(name)].append(number)

    def _log_extra(self, reward: str, /, column: str, values: Iterable[Any]) -> None:
        self._extras[reward, str(column)].extend(values)


def write_tables(run: Path, tables: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    """A file for each batch, by its name, so that a batch that is done again after a crash replaces the lost one."""
    for name, rows in tables.items():
        if rows:
            path = run / COMPLETIONS_FOLDER / f"{name}.jsonl"
            with storage.writing(path):
                path.parent.mkdir(exist_ok=True)
            lines = (json.dumps(row, default=_as_json, skipkeys=True) + "\n" for row in rows)
            storage.write_atomically(path, "".join(lines).encode())


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
