"""Joining a Ray cluster, or starting one that talks to nobody else."""

import contextlib
import logging
import os
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import ray

from offbeat.errors import InputError

LOCAL, AUTO = "local", "auto"
_SECONDS_TO_ANSWER = 3.0
# What every gRPC client opens with: HTTP/2's preface and an empty frame of settings. A server answers with its own.
_GREETING, _SETTINGS_FRAME = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0", 4


def check_reachable(address: str) -> None:
    """Ray itself would try for minutes."""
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
        with socket.create_connection((host, port), _SECONDS_TO_ANSWER) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
                connection.sendall(_GREETING)
                if connection.recv(4, socket.MSG_WAITALL)[3:] != bytes([_SETTINGS_FRAME]):
                    raise OSError("something else answers there")
    except OSError as error:
        raise InputError(
            f"No Ray cluster can be reached at {address} ({error.strerror or error}). Give the address that "
            "`ray start --head` printed, or --ray local."
        ) from None


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """A connection that the caller has made already is used, and left open."""
    if ray.is_initialized():
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="offbeat-ray-"))
        with (
            _handler_kept(signal.SIGTERM),
            _kept_to_itself(Path(home)) if address == LOCAL else contextlib.nullcontext(),
        ):
            try:
                ray.init(
                    address, logging_level=logging.ERROR, **{"include_dashboard": False} if address == LOCAL else {}
                )
            except (ConnectionError, RuntimeError) as error:
                raise InputError(f"Cannot join the Ray cluster {address!r}: {error}") from None
        yield


@contextlib.contextmanager
def _kept_to_itself(home: Path) -> Iterator[None]:
    """A new cluster listens on loopback alone. Without this file it would probe the clouds' metadata addresses."""
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    changes = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    changes |= {"RAY_worker_niceness": "0", "PYTHONUSERBASE": site.getuserbase()}
    constants = ray._private.ray_constants  # which has read the one about clusters already
    before, was_open = {name: os.environ.get(name) for name in changes}, constants.ENABLE_RAY_CLUSTER
    os.environ.update(changes)
    constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        constants.ENABLE_RAY_CLUSTER = was_open
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


@contextlib.contextmanager
def _handler_kept(number: int) -> Iterator[None]:
    """Ray puts in a handler of its own, which exits with another status."""
    handler = signal.getsignal(number)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(number, handler)
