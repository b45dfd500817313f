"""Behaviour cloning's transitions per second beside d3rlpy's, then its time and memory as the data grows.

Both train a 64x64 tanh MLP on batches of 256, and start-up and the first 100 steps are not timed. offbeat's time
includes its normaliser, weights, clipping, validation and checkpoints.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import HERE, measure, metrics, offbeat, peer_python, print_machine, print_table

STEPS, BATCH_SIZE = 2000, 256


def write_data(path: str, transitions: int, is_discrete: bool = False) -> None:
    """Write random demonstrations with 17 observation columns, and 6 continuous actions or one of 4 discrete ones."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv

    rng = np.random.default_rng(0)
    obs = rng.standard_normal((transitions, 17), np.float32)
    actions = obs[:, :4].argmax(axis=1)[:, None] if is_discrete else np.tanh(obs[:, :6] * obs[:, 6:12])
    outcomes = {"rewards": obs[:, 0], "terminals": (np.arange(transitions) % 1000 == 999).astype(np.int8)}
    if path.endswith(".npz"):
        np.savez(path, observations=obs, actions=actions, **outcomes)
    else:
        columns = {f"obs_{index}": values for index, values in enumerate(obs.T)}
        columns |= {f"action_{index}": values for index, values in enumerate(actions.T)}
        pyarrow.csv.write_csv(pa.table(columns | outcomes), path)


def write_data_in_subprocess(path: Path, transitions: int, is_discrete: bool = False) -> Path:
    # A child's peak memory starts from its parent's, so the parent must never hold the data.
    code = f"from cloning_speed import write_data; write_data({str(path)!r}, {transitions}, {is_discrete})"
    subprocess.run([sys.executable, "-c", code], cwd=HERE, check=True)
    return path


def offbeat_throughput(data: Path) -> float:
    with tempfile.TemporaryDirectory() as out:
        offbeat("clone", data, out=out, steps=STEPS, patience="none")
        first, *_, last = metrics(out)
    return BATCH_SIZE * (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def d3rlpy_throughput(data: Path, is_discrete: bool, threads: int) -> float:
    job = {"data": str(data), "discrete": is_discrete, "threads": threads, "steps": STEPS // 2}
    return measure([peer_python("d3rlpy"), HERE / "peers" / "d3rlpy_bc.py", json.dumps(job)]).output["rate"]


def throughput_rows(folder: Path) -> Iterator[list[str]]:
    for is_discrete in (False, True):
        data = write_data_in_subprocess(folder / "rate.npz", 100_000, is_discrete)
        offbeat_runs, d3rlpy_runs = [], {1: [], 2: []}
        for _ in range(3):  # interleaved, so that a change in the machine's load affects both
            offbeat_runs.append(offbeat_throughput(data))
            for threads, runs in d3rlpy_runs.items():
                runs.append(d3rlpy_throughput(data, is_discrete, threads))

        offbeat_speed = statistics.median(offbeat_runs)
        d3rlpy_speed = max(map(statistics.median, d3rlpy_runs.values()))
        actions = "discrete" if is_discrete else "continuous"
        yield [actions, f"{offbeat_speed / d3rlpy_speed:.1f}x", f"{offbeat_speed:,.0f}", f"{d3rlpy_speed:,.0f}"]


def scaling_rows(folder: Path) -> Iterator[list[str]]:
    for suffix in ("npz", "csv"):
        for transitions in (500_000, 5_000_000):
            with tempfile.TemporaryDirectory() as out:
                data = write_data_in_subprocess(folder / f"large.{suffix}", transitions)
                run = offbeat("clone", data, out=out, steps=round(0.9 * transitions / BATCH_SIZE), patience="none")
            yield [suffix.upper(), f"{transitions:,}", f"{run.seconds:.0f}", f"{run.peak_megabytes:,.0f}"]


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        print_table(["Actions", "Over d3rlpy", "offbeat", "d3rlpy"], throughput_rows(Path(scratch)))
        print_table(["File", "Rows", "Seconds to read it and train one epoch", "Peak MB"], scaling_rows(Path(scratch)))
