"""Collecting rollouts on a Ray cluster: the connection, the actors, and replacing an actor that is lost."""

import contextlib
import logging
import os
import pickle
import signal
import site
import socket
import tempfile
import threading
import traceback
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic
from urllib.parse import urlsplit

import ray
from ray.exceptions import (
    ActorUnschedulableError,
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
    RuntimeEnvSetupError,
)
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from offbeat.envs.calls import EnvCall
from offbeat.envs.user_code import pickle_for_worker
from offbeat.errors import InputError, RunError, notify
from offbeat.sampling.sampler import EnvRange, Reply, Request, Sampler
from offbeat.sampling.shipping import NodeCode, UserCode, find_user_code
from offbeat.seeds import Stream, env_seed
from offbeat.version import __version__

LOCAL = "local"
AUTO = "auto"
MAX_CONSECUTIVE_LOSSES = 3
_CONNECT_TIMEOUT_SECONDS = 3.0
_CLOSE_TIMEOUT_SECONDS = 3.0
_ACTOR_LOST_ERRORS = (RayActorError, ActorUnschedulableError, ObjectLostError, OutOfMemoryError, RuntimeEnvSetupError)


@dataclass(frozen=True)
class NodeSetup:
    """What a process on a Ray node needs before it can run the user's code."""

    code: UserCode
    version: str
    home: str | None

    @staticmethod
    def for_cluster(address: str, code: UserCode) -> "NodeSetup":
        # A local cluster starts under a temporary HOME, but the simulator needs the user's.
        return NodeSetup(code, __version__, os.environ.get("HOME") if address == LOCAL else None)

    def apply(self) -> NodeCode:
        """Call it on the node. It makes the user's code importable there."""
        if self.version != __version__:
            raise InputError(f"A node has offbeat {__version__}, but the learner has {self.version}. Install the same.")
        if self.home is not None:
            os.environ["HOME"] = self.home
        runtime_env = ray.get_runtime_context().runtime_env
        code = self.code.on_this_node(is_uploaded=bool(runtime_env.get("working_dir") or runtime_env.get("py_modules")))
        code.activate()
        return code


class _SamplerActor:
    """A Ray actor around a `Sampler`. It exchanges pickles, since Ray would deliver read-only arrays."""

    def __init__(self, node_setup: NodeSetup, pickled_spec: bytes) -> None:
        self._node_setup, self._pickled_spec = node_setup, pickled_spec
        # Made with the first request, since Ray reports an error in a constructor as a lost actor.
        self._sampler: Sampler | None = None

    def serve(self, message: bytes) -> bytes:
        """Return a pickled rollout or a call's results, or a pickled exception for the learner to raise."""
        reply: Any
        try:
            if self._sampler is None:
                self._sampler = self._make_sampler()
            request = pickle.loads(message)
            if isinstance(request, EnvCall):
                return pickle_for_worker(self._sampler.apply(request))
            self._sampler.submit(request)
            reply = self._sampler.collect()
        except (InputError, RunError) as error:
            reply = error
        except Exception:
            reply = RunError(f"A Ray actor failed in the environment's code:\n\n{traceback.format_exc()}")
        return pickle.dumps(reply, pickle.HIGHEST_PROTOCOL)

    def close(self) -> None:
        if self._sampler is not None:
            self._sampler.close()

    def _make_sampler(self) -> Sampler:
        code = self._node_setup.apply()
        spec = pickle.loads(self._pickled_spec)  # like the requests, it comes from this run's learner
        return spec.changed(source=code.relocate(spec.source)).start()


@dataclass
class _RemoteWorker:
    """The learner's handle on the actor that currently runs one range of environments."""

    spec: EnvRange
    actor: Any = None
    node_id: str | None = None
    pending: deque[tuple[bytes, ray.ObjectRef]] = field(default_factory=deque)
    """The messages whose replies have not been read, each with its reply."""

    def send(self, message: bytes) -> None:
        self.pending.append((message, self.actor.serve.remote(message)))


class RaySampler(Generic[Request, Reply]):
    """A `Sampler` that divides the environments among Ray actors: `workers` of them, or one per CPU of the cluster.

    An actor that is lost is replaced on a surviving node, with fresh episodes, and gets the latest `EnvCall` for each
    attribute again.
    """

    def __init__(self, spec: EnvRange[Request, Reply], address: str, workers: int | None) -> None:
        self._pending_requests: deque[Request] = deque()
        self._ready: deque[Reply] = deque()
        self._join = spec.join
        self._latest_calls: dict[str, bytes] = {}
        self._steps = 0
        """The run's count at the start of the latest rollout that was waited for."""
        self._restarted: list[int] = []
        self._workers: list[_RemoteWorker] = []
        self._node_setup = NodeSetup.for_cluster(address, find_user_code(spec.source, spec.encoder))

        with contextlib.ExitStack() as stack:
            if not ray.is_initialized():  # a connection that the caller made is used, and left open
                stack.enter_context(connect(address, self._node_setup.code))
            stack.callback(self._stop_actors)
            self._actor_class = ray.remote(_SamplerActor)

            cluster_cpus = int(ray.cluster_resources().get("CPU", 0))
            for worker_spec in spec.split(workers or max(1, min(spec.copies, cluster_cpus))):
                worker = _RemoteWorker(worker_spec)
                self._start_actor(worker)
                self._workers.append(worker)
            self.close = stack.pop_all().close

    def submit(self, request: Request) -> None:
        self._pending_requests.append(request)
        for worker in self._workers:
            worker.send(pickle.dumps(request.for_envs(worker.spec.env_ids), pickle.HIGHEST_PROTOCOL))

    def collect(self) -> Reply:
        return self._ready.popleft() if self._ready else self._receive_reply()

    def apply(self, call: EnvCall) -> list[Any]:
        message, results = pickle_for_worker(call), []
        while self._pending_requests:
            self._ready.append(self._receive_reply())
        for worker in self._workers:  # one at a time, so that no reply is left unread after an error
            worker.send(message)
            results.extend(self._receive(worker))
        if call.kind != "get":
            self._latest_calls.pop(call.name, None)
            self._latest_calls[call.name] = message
        return results

    def _receive_reply(self) -> Reply:
        self._steps = self._pending_requests.popleft().steps_before
        reply: Any = self._join(list(map(self._receive, self._workers)))
        restarted, self._restarted = self._restarted, []
        return replace(reply, restarted=tuple(sorted(set(restarted))))

    def _start_actor(self, worker: _RemoteWorker) -> None:
        worker.node_id = self._choose_node(worker)
        # Reserving a CPU would stall the run on a full cluster. Without one, Ray ignores a soft affinity.
        affinity = NodeAffinitySchedulingStrategy(worker.node_id, soft=False)
        actor_class = self._actor_class.options(num_cpus=0, scheduling_strategy=affinity)
        worker.actor = actor_class.remote(self._node_setup, pickle_for_worker(worker.spec))

    def _choose_node(self, worker: _RemoteWorker) -> str:
        """The node with the most CPUs per actor. The worker's last node may be dead yet listed, so it comes last."""
        cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}
        actors = Counter(other.node_id for other in self._workers if other is not worker)
        return max(cpus, key=lambda node_id: (node_id != worker.node_id, cpus[node_id] / (1 + actors[node_id])))

    def _receive(self, worker: _RemoteWorker) -> Any:
        """The worker's next reply, for which its actor may have to be replaced."""
        name = f"The Ray actor of environments {worker.spec.env_ids[0]} to {worker.spec.env_ids[-1]}"
        losses = 0
        while True:
            try:
                reply = pickle.loads(ray.get(worker.pending[0][1]))
                worker.pending.popleft()
                break
            except _ACTOR_LOST_ERRORS as error:
                losses += 1
                if losses == MAX_CONSECUTIVE_LOSSES:
                    raise RunError(
                        f"{name} was lost {losses} times in a row. The simulator may crash, or a node may lack "
                        f"offbeat. Ray says:\n\n{error}"
                    ) from None
            notify(f"{name} was lost at step {self._steps:,}. Another takes its place.")
            self._replace_actor(worker)

        if isinstance(reply, Exception):
            raise reply
        return reply

    def _replace_actor(self, worker: _RemoteWorker) -> None:
        """Start another actor, with new environment seeds, and send it every pending request."""
        ray.kill(worker.actor)
        seed = env_seed(worker.spec.seed, Stream.TRAINING_ENVS, self._steps)
        worker.spec = worker.spec.changed(seed=seed)
        self._start_actor(worker)
        self._restarted.extend(worker.spec.env_ids)
        for message in self._latest_calls.values():
            worker.actor.serve.remote(message)
        unanswered, worker.pending = worker.pending, deque()
        for message, _ in unanswered:
            worker.send(message)

    def _stop_actors(self) -> None:
        if self._workers:
            closing = [worker.actor.close.remote() for worker in self._workers]
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_TIMEOUT_SECONDS)
        for worker in self._workers:
            ray.kill(worker.actor)


def check_reachable(address: str) -> None:
    """Raise InputError unless something listens at the address. Ray itself would keep trying for minutes."""
    if address == AUTO:
        address = os.environ.get("RAY_ADDRESS") or ray._private.utils.read_ray_address() or AUTO
    if address in (LOCAL, AUTO) or ray.is_initialized():
        return

    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port) or "/" in address:
        raise InputError(f"ray (--ray) is {address!r}, but must be the head node's HOST:PORT, auto or local.")

    try:
        socket.create_connection((host, port), _CONNECT_TIMEOUT_SECONDS).close()
    except OSError as error:
        raise InputError(
            f"No Ray cluster can be reached at {address} ({error.strerror or error}). Give the address that "
            "`ray start --head` printed, or --ray local."
        ) from None


@contextlib.contextmanager
def connect(address: str, code: UserCode) -> Iterator[None]:
    """Start a local cluster, or join one and upload the user's code to it, for the length of the block."""
    with contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            with _preserve_signal_handler(signal.SIGTERM):  # Ray's handler exits with another status
                if address == LOCAL:
                    home = stack.enter_context(tempfile.TemporaryDirectory(prefix="offbeat-ray-"))
                    _start_local_cluster(Path(home))
                else:
                    _join_cluster(address, code)
        except RuntimeEnvSetupError as error:
            raise InputError(f"Cannot send your code to the Ray cluster {address!r}: {error}") from None
        except (ConnectionError, RuntimeError) as error:
            raise InputError(f"Cannot join the Ray cluster {address!r}: {error}") from None
        yield


def _join_cluster(address: str, code: UserCode) -> None:
    variables = {
        "RAY_RUNTIME_ENV_IGNORE_GITIGNORE": "1",  # a simulator's data files are often among those that git ignores
        # Despite its name, the number of attempts to connect. Each takes 40 seconds if the server is not Ray.
        "RAY_gcs_server_port_wait_time_s": os.environ.get("RAY_gcs_server_port_wait_time_s", "1"),  # noqa: SIM112
    }
    with _set_environ(variables):
        ray.init(address, runtime_env=code.runtime_env(), logging_level=logging.ERROR)


def _start_local_cluster(home: Path) -> None:
    """Start Ray on loopback alone, with no dashboard or usage statistics, and with `home` as its HOME."""
    # Without this file, Ray would probe the cloud providers' metadata addresses.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    variables = {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with HOME
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this binds Ray to loopback
        "RAY_worker_niceness": "0",
    }
    # This process read the loopback variable when it imported Ray.
    constants = ray._private.ray_constants
    previous, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, False
    try:
        with _set_environ(variables):
            ray.init(LOCAL, include_dashboard=False, logging_level=logging.ERROR)
    finally:
        constants.ENABLE_RAY_CLUSTER = previous


@contextlib.contextmanager
def _set_environ(variables: dict[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous)


@contextlib.contextmanager
def _preserve_signal_handler(number: int) -> Iterator[None]:
    handler = signal.getsignal(number)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(number, handler)
