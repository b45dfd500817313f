"""Joining a Ray cluster, or starting a local one that contacts no other machine."""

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
from ray.exceptions import RuntimeEnvSetupError

from offbeat.errors import InputError
from offbeat.sampling.shipping import UserCode

LOCAL = "local"
AUTO = "auto"
_CONNECT_TIMEOUT_SECONDS = 3.0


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
