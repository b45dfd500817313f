"""Running a sweep's jobs as Ray tasks. Nodes need no shared disk, since each task sends its run's files back."""

import contextlib
import pickle
import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from offbeat import storage
from offbeat.envs.sources import EnvSource
from offbeat.envs.user_code import pickle_for_worker
from offbeat.errors import safe_to_show
from offbeat.runs.folder import RunFolder
from offbeat.sampling.cluster import NodeSetup, check_reachable, connect
from offbeat.sampling.shipping import find_user_code
from offbeat.sweeping.jobs import Job, run_job
from offbeat.sweeping.trials import Outcome

_RETRIES_AFTER_A_LOSS = 1


class ClusterJobs:
    """Has `LocalJobs`'s methods. By default it runs one job for each of the cluster's CPUs."""

    def __init__(self, address: str, source: EnvSource, encoder: Any, slots: int | None) -> None:
        check_reachable(address)
        self._source, self._node_setup = source, NodeSetup.for_cluster(address, find_user_code(source, encoder))
        self._connection = contextlib.ExitStack()
        if not ray.is_initialized():  # a connection that the caller made is used, and left open
            self._connection.enter_context(connect(address, self._node_setup.code))
        self.slots = slots or max(1, int(ray.cluster_resources().get("CPU", 0)))
        self._threads = ThreadPoolExecutor(self.slots, "offbeat-trial")
        self._task = ray.remote(num_cpus=1, max_calls=1, max_retries=_RETRIES_AFTER_A_LOSS)(_run_on_node)
        self._replies: set[Any] = set()

    def submit(self, job: Job) -> Future[Outcome]:
        reply = self._task.remote(self._node_setup, pickle_for_worker((job, self._source)))
        self._replies.add(reply)
        return self._threads.submit(self._receive, job, reply)

    def close(self) -> None:
        with self._connection:
            for reply in self._replies.copy():
                ray.cancel(reply, force=True)
            self._threads.shutdown()

    def _receive(self, job: Job, reply: Any) -> Outcome:
        try:
            outcome, record, files = ray.get(reply)
        except RayError as error:
            return Outcome("failed", error=safe_to_show(str(error)))
        finally:
            self._replies.discard(reply)
        shutil.rmtree(job.path, ignore_errors=True)
        for name, content in files.items():
            (job.path / name).parent.mkdir(parents=True, exist_ok=True)
            storage.write_atomically(job.path / name, content)
        if record is not None:
            RunFolder(job.path).write_config(record | {"env": self._source.env_string})
        return outcome


def _run_on_node(node_setup: NodeSetup, message: bytes) -> tuple[Outcome, dict[str, Any] | None, dict[Path, bytes]]:
    """Return the outcome, the content of the run's config.json, and its other files."""
    code = node_setup.apply()
    job, source = pickle.loads(message)  # from the sweep's own process
    with tempfile.TemporaryDirectory(prefix="offbeat-trial-") as scratch:
        folder = RunFolder(Path(scratch, "run"))
        outcome = run_job(replace(job, inputs={**job.inputs, "env": code.relocate(source).target}, path=folder.path))
        if not folder.config.exists():
            return outcome, None, {}
        left_out = (folder.config, folder.previous_checkpoint, folder.lock)
        files = [path for path in folder.path.rglob("*") if path.is_file() and path not in left_out]
        return outcome, folder.read_config(), {path.relative_to(folder.path): path.read_bytes() for path in files}
