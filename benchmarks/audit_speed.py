"""`offbeat audit` against a process that only parses the same JSON Lines with orjson. Medians of 3."""

import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import measure, offbeat, print_machine, print_table

PARSE = "import sys, orjson\nfor line in open(sys.argv[1], 'rb'): orjson.loads(line)\nprint(0)"
CASES = ((1_000_000, 1000), (10_000_000, 1000), (10_000_000, 40))


def write_dump(path: str, tokens: int, length: int) -> None:
    """An honest sampler with a little noise, which is the slowest case since every test has to run."""
    import numpy as np
    import orjson

    rng = np.random.default_rng(0)
    with Path(path).open("wb") as file:
        for index in range(tokens // length):
            sampler = -rng.exponential(1.2, length)
            train = sampler + rng.normal(0, 0.02, length) * -np.expm1(sampler)
            row = {"tokens": rng.integers(50_000, size=length), "step": index * length // 100_000}
            row |= {"logp_sampler": sampler.round(6), "logp_train": train.round(6)}
            file.write(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE))


def rows() -> Iterator[list[str]]:
    for tokens, length in CASES:
        with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
            write_dump(file.name, tokens, length)
            turns = [(measure([sys.executable, "-c", PARSE, file.name]), offbeat("audit", file.name)) for _ in range(3)]
        assert all(audit.output["tokens"] == tokens and audit.output["cause"] == "drift" for _, audit in turns)
        parsing, auditing = (statistics.median(run.seconds for run in runs) for runs in zip(*turns, strict=True))
        peak = max(audit.peak_megabytes for _, audit in turns)
        yield [
            f"{tokens:,}",
            str(length),
            f"{parsing:.2f}",
            f"{auditing:.2f}",
            f"{auditing / parsing:.1f}x",
            f"{peak:.0f}",
        ]


if __name__ == "__main__":
    print_machine()
    print_table(["Tokens", "A sequence", "Parsing, s", "Audit, s", "Ratio", "Peak MB"], rows())
