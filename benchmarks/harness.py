"""What the benchmarks share: peers in environments of their own, measured processes, and tables."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent

# A peer that steps environments gets the Gymnasium and MuJoCo that offbeat is measured with.
PEERS = {
    "sb3": [
        "torch==2.13.0",
        "stable-baselines3==2.9.2",
        "sbx-rl==0.28.0",
        "gymnasium[mujoco]==1.4.0",
        "mujoco==4.2.0",
    ],
    "sb3_atari": ["torch==2.13.0", "stable-baselines3==2.9.2", "ale-py==0.12.1", "opencv-python-headless"],
    "rejax": ["rejax==0.1.3", "gymnax==0.0.9"],
    "rsl_rl": ["torch==2.13.0", "rsl-rl-lib==6.1.0", "gymnasium==1.4.0"],
    "mjlab": ["torch==2.13.0", "mjlab==1.6.1", "--editable", str(HERE.parent)],
    "d3rlpy": ["torch==2.13.0", "d3rlpy==2.8.1"],
    "sheeprl": ["torch==2.13.0", "sheeprl==0.8.4"],
    "trl": ["torch==2.13.0", "trl==1.20.0", "peft==0.22.0", "transformers==5.27.1"],
}


@dataclass(frozen=True)
class Finished:
    output: Any
    """The JSON on the last line of its stdout."""
    seconds: float
    peak_megabytes: float


def peer_python(name: str) -> Path:
    """The interpreter of a peer's environment, which is made on first use."""
    home = HERE / ".peers" / name
    python, stamp, wanted = home / "bin" / "python", home / "installed", "\n".join(PEERS[name])
    if not stamp.exists() or stamp.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEERS[name]], check=True)
        stamp.write_text(wanted)
    return python


def measure(
    command: Sequence[Any], env: Mapping[str, str] | None = None, cores: int | None = None, *, prints_json: bool = True
) -> Finished:
    """Run a whole process, optionally held to some of the cores."""

    def pin() -> None:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])

    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(
            [str(word) for word in command],
            stdout=stdout,
            stderr=stderr,
            env={**os.environ, **(env or {})},
            preexec_fn=pin if cores else None,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command} exited with {process.returncode}:\n{stderr.read()[-3000:]}")
        return Finished(
            json.loads(stdout.read().splitlines()[-1]) if prints_json else None, seconds, usage.ru_maxrss / 1024
        )


def offbeat(*arguments: Any, env: Mapping[str, str] | None = None, **settings: Any) -> Finished:
    """Run the command line as a user would, with keywords as flags."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    return measure([sys.executable, "-m", "offbeat", *arguments, *flags, "--json"], env)


def metrics(run: str | Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Markdown, a row at a time as it is measured."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def print_machine() -> None:
    info = Path("/proc/cpuinfo").read_text()
    model = next((line.split(": ")[1] for line in info.splitlines() if line.startswith("model name")), "unknown CPU")
    vectors = "AVX-512" if "avx512f" in info else "AVX2" if "avx2" in info else platform.machine()
    print(f"{model}, {len(os.sched_getaffinity(0))} cores, {vectors}, Python {platform.python_version()}")
    if core_type := os.environ.get("OPENBLAS_CORETYPE"):
        print(f"OPENBLAS_CORETYPE holds NumPy's and the kernels' matrix products to {core_type}'s instructions.")
