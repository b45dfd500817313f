"""Running a command that starts Ray, which otherwise calls cloud metadata addresses and listens on every interface.

It gets a home folder that stops those calls, and as root, a network of its own with nothing but loopback.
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

_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x1
# Its processes are a family of their own too, and all end with the first.
NAMESPACES = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc"]


@contextlib.contextmanager
def sealed(command: Sequence[Any]) -> Iterator[tuple[list[str], dict[str, str]]]:
    """The command to run instead, and its environment."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # every node's address is then 127.0.0.1
        env["RAY_worker_niceness"] = "0"  # or beside any other work, its workers would hardly run
        yield [*([*NAMESPACES, sys.executable, __file__] if os.geteuid() == 0 else []), *map(str, command)], env


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.execv(sys.argv[1], sys.argv[1:])
