"""Sending a run's settings and metrics to Weights & Biases or MLflow, through their own clients.

A client works on a thread of its own, so that neither its errors nor its network can hold up a run.
"""

import contextlib
import json
import math
import os
import queue
import re
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from offbeat.errors import notify
from offbeat.redaction import redacted
from offbeat.runs.folder import RunFolder
from offbeat.training.progress import Listener

SECONDS_TO_FINISH = 60.0
_MAX_ROWS_AT_ONCE = 500
_DEFAULT_PROJECT = "offbeat"

Row = Mapping[str, Any]


class _Run(NamedTuple):
    folder: RunFolder
    id: str
    """The same after a resume, and different for each seed."""
    settings: dict[str, Any]


@contextlib.contextmanager
def tracker(name: str, folder: RunFolder) -> Iterator[Listener]:
    """Yield a function that queues a row for the tracker `name`. A failure gets one notice, and ends the sending."""
    record = folder.read_config()
    settings = redacted({"env": record["env_name"], "kind": record["kind"], **record["settings"]})
    run = _Run(folder, f"{record['id']}-{settings['seed']}", settings)
    rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
    errors: list[BaseException] = []
    has_notified = False

    def send() -> None:
        try:
            _SENDERS[name](run, _batches(rows))
        except BaseException as error:  # a client may call sys.exit
            errors.append(error)

    def notify_once(problem: str) -> None:
        nonlocal has_notified
        if not has_notified:
            has_notified = True
            notify(f"The {name} logger {problem:.500}. {folder.metrics} has every row.")

    def add_row(row: Row) -> None:
        if errors:
            notify_once(f"failed, and the run goes on without it: {errors[0]!r}")
        else:
            rows.put(row)

    thread = threading.Thread(target=send, name=f"offbeat-{name}", daemon=True)
    thread.start()
    try:
        yield add_row
    finally:
        rows.put(None)
        thread.join(SECONDS_TO_FINISH)
        if errors or thread.is_alive():
            notify_once(f"failed: {errors[0]!r}" if errors else f"had not finished after {SECONDS_TO_FINISH:g} seconds")


def _batches(rows: queue.SimpleQueue[Row | None]) -> Iterator[list[Row]]:
    """The rows that have gathered since the last batch, until None comes."""
    batch = []
    while (row := rows.get()) is not None:
        batch.append(row)
        if rows.empty() or len(batch) == _MAX_ROWS_AT_ONCE:
            yield batch
            batch = []
    yield batch


def _send_to_wandb(run: _Run, batches: Iterable[list[Row]]) -> None:
    """A W&B run that the caller has begun is used, and left open."""
    import wandb

    with contextlib.ExitStack() as stack:
        client = wandb.run
        if client is None:
            client = wandb.init(
                project=os.environ.get("WANDB_PROJECT", _DEFAULT_PROJECT),
                id=run.id,
                name=str(run.folder.path),
                dir=run.folder.path,
                resume="allow",
                # Or it would send the command line, secrets and all, and whatever the simulator prints.
                settings=wandb.Settings(console="off", x_disable_meta=True),
            )
            stack.callback(client.finish)
        client.config.update(run.settings, allow_val_change=True)
        client.define_metric("*", step_metric="steps")  # its own step could not go back to a checkpoint's
        for batch in batches:
            for row in batch:
                client.log(dict(row))


def _send_to_mlflow(run: _Run, batches: Iterable[list[Row]]) -> None:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client, name = MlflowClient(), os.environ.get("MLFLOW_EXPERIMENT_NAME", _DEFAULT_PROJECT)
    experiment = client.get_experiment_by_name(name)
    experiment_id = client.create_experiment(name) if experiment is None else experiment.experiment_id
    if earlier := client.search_runs([experiment_id], f"tags.offbeat_run = '{run.id}'"):
        run_id = earlier[0].info.run_id
    else:
        run_id = client.create_run(
            experiment_id, tags={"offbeat_run": run.id}, run_name=str(run.folder.path)
        ).info.run_id
        params = [
            Param(key, value if isinstance(value, str) else json.dumps(value)) for key, value in run.settings.items()
        ]
        client.log_batch(run_id, params=params)

    for batch in batches:
        milliseconds = round(1000 * time.time())
        metrics = [
            Metric(re.sub(r"[^\w./ -]", "_", key), value, milliseconds, row["steps"])
            for row in batch
            for key, value in row.items()
            if key != "steps" and math.isfinite(value)
        ]
        client.log_batch(run_id, metrics)
    client.set_terminated(run_id)


_SENDERS = {"wandb": _send_to_wandb, "mlflow": _send_to_mlflow}
