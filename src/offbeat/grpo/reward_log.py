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

# The trainer's metrics, which a reward function must not overwrite.
_RESERVED_METRICS = (
    *("steps", "seconds", "collect_seconds", "update_seconds", "mean_return", "return", "success_rate"),
    *("mean_length", "cut_off_share", "entropy", "equal_reward_share", "distinct_bigram_share"),
    *("mean_turns", "tool_calls", "tool_error_share", "resampled_groups", "rejected_share", "teacher_kl", "lag"),
    *("policy_loss", "clip_fraction", "reference_kl", "gradient_norm"),
)
_RESERVED_PREFIXES = ("eval_", "mismatch_", "reward/")


class RewardLog:
    """Collects what the reward functions log about one batch."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._extra_columns: dict[tuple[str, str], list[Any]] = defaultdict(list)
        """By the names of the function and of the column."""

    def callbacks(self, function_name: str) -> dict[str, Callable[..., None]]:
        """`log_metric` and `log_extra`, as keyword arguments for one reward function."""
        return {
            "log_metric": partial(self._log_metric, function_name),
            "log_extra": partial(self._log_extra, function_name),
        }

    def metrics(self) -> dict[str, float]:
        """The mean of each logged metric. One whose name the trainer uses gets the prefix `logged/`."""
        means = {}
        for name, values in self._metrics.items():
            is_reserved = name in _RESERVED_METRICS or name.startswith(_RESERVED_PREFIXES)
            means[f"logged/{name}" if is_reserved else name] = float(np.mean(values))
        return means

    def table(self, base_columns: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
        """A row for each completion, with `base_columns` and the logged ones. Empty if none was logged."""
        if not self._extra_columns:
            return []
        columns = dict(base_columns)
        row_count = len(next(iter(columns.values())))
        for (function_name, column), values in self._extra_columns.items():
            if len(values) != row_count:
                raise RewardError(
                    f"The reward function {function_name} gave log_extra {len(values)} values of {column!r} for "
                    f"{row_count} completions. Give one for each."
                )
            columns[f"{function_name}/{column}" if column in columns else column] = values
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _log_metric(self, function_name: str, /, name: str, value: float) -> None:
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            raise RewardError(
                f"The reward function {function_name} gave log_metric {value!r:.80} for {name!r}. Give one number."
            ) from None
        if math.isfinite(number):  # NaN is the mean of nothing, in a batch to which the metric does not apply
            self._metrics[str(name)].append(number)

    def _log_extra(self, function_name: str, /, column: str, values: Iterable[Any]) -> None:
        self._extra_columns[function_name, str(column)].extend(values)


def write_completion_tables(run: Path, tables: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    """Write each batch's table to a file of its name, so that a batch that is repeated after a crash replaces it."""
    for name, rows in tables.items():
        if rows:
            path = run / COMPLETIONS_FOLDER / f"{name}.jsonl"
            with storage.writing(path):
                path.parent.mkdir(exist_ok=True)
            lines = (json.dumps(row, default=_to_json_value, skipkeys=True) + "\n" for row in rows)
            storage.write_atomically(path, "".join(lines).encode())


def _to_json_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
