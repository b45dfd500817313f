"""`completions.jsonl`: a sample of what the model wrote in training, with a row for each completion.

Its size is bounded. When it is full every other batch goes, so those that stay cover the whole run evenly.
"""

import contextlib
import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offbeat import storage
from offbeat.language.messages import REASONING_FIELDS, content_text

if TYPE_CHECKING:
    import numpy as np

    from offbeat.grpo.episodes import Episode

Row = dict[str, Any]

MAX_BATCHES = 32
GROUPS_PER_BATCH = 2
MAX_COMPLETIONS_PER_GROUP = 16
MAX_CHARACTERS = 8000
"""Of a prompt or a completion. A longer one loses its middle."""


class CompletionLog:
    """`steps` is the step at which training starts or resumes. Rows from later steps, of lost updates, are dropped."""

    def __init__(self, path: Path, steps: int, steps_per_batch: int) -> None:
        self._path, self._steps_per_batch = path, steps_per_batch
        self._rows = [row for row in read_rows(path) if row["step"] <= steps]

    def add(
        self, step: int, groups: Sequence[Sequence["Episode"]], rewards: "np.ndarray", advantages: "np.ndarray"
    ) -> None:
        """Add the batch that ended at `step`. The arrays have a row for each group."""
        stride = 2 ** max(0, math.ceil(math.log2(self._batch_number(step) / MAX_BATCHES)))
        self._rows = [row for row in self._rows if (self._batch_number(row["step"]) - 1) % stride == 0]
        for index, group in enumerate(groups[:GROUPS_PER_BATCH]):
            kept = zip(
                group[:MAX_COMPLETIONS_PER_GROUP], rewards[index].tolist(), advantages[index].tolist(), strict=False
            )
            self._rows += [_make_row(step, index, *entry) for entry in kept]

    def flush(self) -> None:
        if self._rows:
            lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in self._rows)
            storage.write_atomically(self._path, "".join(lines).encode(errors="replace"))

    def _batch_number(self, step: int) -> int:
        return math.ceil(step / self._steps_per_batch)


def read_rows(path: Path) -> list[Row]:
    """The file's rows. It is only a sample, so a line that has been damaged is skipped."""
    rows = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with contextlib.suppress(ValueError, RecursionError):
            row = json.loads(line)
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                rows.append(row)
    return rows


def read_groups(path: Path) -> list[list[Row]]:
    return [list(rows) for _, rows in itertools.groupby(read_rows(path), lambda row: (row["step"], row.get("group")))]


def _make_row(step: int, group: int, episode: "Episode", reward: float, advantage: float) -> Row:
    prompt = episode.prompt.text
    return {
        "step": step,
        "group": group,
        "prompt": _shortened(prompt if isinstance(prompt, str) else _transcript(prompt)),
        "completion": _shortened(episode.last_reply if len(episode.messages) == 1 else _transcript(episode.messages)),
        "reward": None if math.isnan(reward) else reward,
        "advantage": advantage,
        "tokens": episode.length,
        "truncated": bool(episode.completion.is_truncated),
    }


def _transcript(messages: Sequence[Row]) -> str:
    def text(message: Row) -> str:
        reasoning = [str(message[name]) for name in REASONING_FIELDS if message.get(name)]
        calls = message.get("tool_calls") or []
        functions = [call.get("function", call) for call in calls] if isinstance(calls, list) else [calls]
        printed_calls = [json.dumps(function, ensure_ascii=False, default=str) for function in functions]
        return " ".join(filter(None, [*reasoning, content_text(message), *printed_calls]))

    return "\n".join(f"[{message['role']}] {text(message)}" for message in messages)


def _shortened(text: str) -> str:
    half = MAX_CHARACTERS // 2
    return text if len(text) <= MAX_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
