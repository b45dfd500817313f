"""Running a command that starts Ray or torchrun. Both listen on every interface, and Ray calls metadata addresses.

The command gets a home folder that disables those calls and, as root, a network namespace with only loopback.
"""

import contextlib
import fcntl
import os
import socket
import struct
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
"""The variables that keep the experiment trackers from calling out."""
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1
# In a PID namespace, all of the command's processes end when the first one does.
NAMESPACES = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc"]


@contextlib.contextmanager
def sealed(command: Sequence[Any]) -> Iterator[tuple[list[str], dict[str, str]]]:
    """Yield the command to run in place of `command`, and its environment variables."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # every node's address is then 127.0.0.1
        env["RAY_worker_niceness"] = "0"  # or Ray's workers would starve on a busy machine
        launcher = [*NAMESPACES, sys.executable, __file__] if os.geteuid() == 0 else []
        yield [*launcher, *map(str, command)], env


if __name__ == "__main__":
    # Inside the new namespaces: bring loopback up, then become the command.
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    os.execvp(sys.argv[1], sys.argv[1:])
