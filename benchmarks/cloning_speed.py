"""Rows a second beside d3rlpy's BC, at 64x64 tanh and batch 256; then time and memory as the data grows.

offbeat's rate includes its normaliser, weights, clipping, validation and checkpoints. Both rates leave
out start-up and the first 100 steps.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import HERE, measure, metrics, offbeat, peer_python, print_machine, print_table

STEPS, BATCH = 2000, 256


def write_data(path: str, rows: int, is_discrete: bool = False) -> None:
    """17 observations, and 6 actions or a choice of 4."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv

    rng = np.random.default_rng(0)
    obs = rng.standard_normal((rows, 17), np.float32)
    actions = obs[:, :4].argmax(axis=1)[:, None] if is_discrete else np.tanh(obs[:, :6] * obs[:, 6:12])
    notes = {"rewards": obs[:, 0], "terminals": (np.arange(rows) % 1000 == 999).astype(np.int8)}
    if path.endswith(".npz"):
        np.savez(path, observations=obs, actions=actions, **notes)
    else:
        named = {f"{name}_{i}": own for name, x in (("obs", obs), ("action", actions)) for i, own in enumerate(x.T)}
        pyarrow.csv.write_csv(pa.table(named | notes), path)


def written(path: Path, rows: int, is_discrete: bool = False) -> Path:
    # In a process of its own, since a child's peak memory starts from its parent's.
    code = f"from cloning_speed import write_data; write_data({str(path)!r}, {rows}, {is_discrete})"
    subprocess.run([sys.executable, "-c", code], cwd=HERE, check=True)
    return path


def own_rate(data: Path) -> float:
    with tempfile.TemporaryDirectory() as out:
        offbeat("clone", data, out=out, steps=STEPS, patience="none")
        first, *_, last = metrics(out)
    return BATCH * (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def peer_rate(data: Path, is_discrete: bool, threads: int) -> float:
    job = {"data": str(data), "discrete": is_discrete, "threads": threads, "steps": STEPS // 2}
    return measure([peer_python("d3rlpy"), HERE / "peers" / "d3rlpy_bc.py", json.dumps(job)]).output["rate"]


def rates(folder: Path) -> Iterator[list[str]]:
    for is_discrete in (False, True):
        data = written(folder / "rate.npz", 100_000, is_discrete)
        turns = [(own_rate(data), *(peer_rate(data, is_discrete, threads) for threads in (1, 2))) for _ in range(3)]
        own, *peers = (statistics.median(column) for column in zip(*turns, strict=True))
        yield [
            "discrete" if is_discrete else "continuous",
            f"{own / max(peers):.1f}x",
            f"{own:,.0f}",
            f"{max(peers):,.0f}",
        ]


def scaling(folder: Path) -> Iterator[list[str]]:
    for suffix in ("npz", "csv"):
        for rows in (500_000, 5_000_000):
            with tempfile.TemporaryDirectory() as out:
                data = written(folder / f"large.{suffix}", rows)
                run = offbeat("clone", data, out=out, steps=round(0.9 * rows / BATCH), patience="none")
            yield [suffix.upper(), f"{rows:,}", f"{run.seconds:.0f}", f"{run.peak_megabytes:,.0f}"]


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        print_table(["Actions", "Over d3rlpy", "offbeat", "d3rlpy"], rates(Path(scratch)))
        print_table(["File", "Rows", "Seconds to read it and train one epoch", "Peak MB"], scaling(Path(scratch)))
