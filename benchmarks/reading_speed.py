"""The time and memory of reading a CSV log, beside pyarrow's reader, and of a Parquet file that is mapped.

Each time is that of the call alone, in a process of its own, and the best of three.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from harness import measure, print_machine, print_table
from pyarrow import csv, parquet

ROWS_AT_ONCE = 100_000
TIMED = """
import json, sys, time, warnings
import pyarrow.csv, pyarrow.parquet, offbeat
warnings.simplefilter("ignore")
read = {reader}
start = time.perf_counter()
read(sys.argv[1])
print(json.dumps(time.perf_counter() - start))
"""


def tables(rows: int) -> Iterator[pa.Table]:
    """Eight observed numbers, a category, a discrete action with its probability, and episodes of 200 steps."""
    rng = np.random.default_rng(0)
    for start in range(0, rows, ROWS_AT_ONCE):
        index = np.arange(start, min(rows, start + ROWS_AT_ONCE))
        numbers = {f"obs_{column}": rng.normal(size=len(index)).astype(np.float32) for column in range(8)}
        yield pa.table({
            "episode": index // 200,
            **numbers,
            "mode": rng.choice(["eco", "normal", "boost"], len(index)),
            "action": rng.integers(4, size=len(index)),
            "action_prob": rng.uniform(0.1, 0.9, len(index)).astype(np.float32),
            "reward": rng.normal(size=len(index)).astype(np.float32),
            "truncated": (index % 200 == 199).astype(int),
        })  # fmt: skip


def compare(path: Path, rows: int) -> list[str]:
    module = csv if path.suffix == ".csv" else parquet
    with (csv.CSVWriter if module is csv else parquet.ParquetWriter)(str(path), next(tables(1)).schema) as writer:
        for table in tables(rows):
            writer.write_table(table)
    ours, peer = (
        min(
            (measure([sys.executable, "-c", TIMED.format(reader=reader), path]) for _ in range(3)),
            key=lambda run: run.output,
        )
        for reader in ("offbeat.inspect", "pyarrow.csv.read_csv" if module is csv else "pyarrow.parquet.read_table")
    )
    figures = f"{ours.output:.2f}", f"{peer.output:.2f}", f"{ours.output / peer.output:.1f}x"
    return [path.suffix[1:], f"{rows:,}", *figures, f"{ours.peak_megabytes:,.0f}", f"{peer.peak_megabytes:,.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--formats", nargs="+", default=["csv", "parquet"])
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        results = (
            compare(Path(folder, f"log.{suffix}"), rows) for suffix in arguments.formats for rows in arguments.rows
        )
        print_table(["Format", "Rows", "`inspect`, s", "pyarrow, s", "Ratio", "Peak MB", "pyarrow's"], results)
