"""`offbeat audit` against a process that only parses the same JSON Lines with orjson. Medians of 3."""

import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import measure, offbeat, print_machine, print_table

PARSE = "import sys, orjson\nfor line in open(sys.argv[1], 'rb'): orjson.loads(line)\nprint(0)"
# (tokens in all, sequence length)
CASES = ((1_000_000, 1000), (10_000_000, 1000), (10_000_000, 40))


def write_dump(path: str, tokens: int, length: int) -> None:
    """A bug-free sampler with a little noise, which is the slowest case since every test has to run."""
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


def benchmark_rows() -> Iterator[list[str]]:
    for tokens, length in CASES:
        with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
            write_dump(file.name, tokens, length)
            parses, audits = [], []
            for _ in range(3):  # interleaved, so that both see the same load on the machine
                parses.append(measure([sys.executable, "-c", PARSE, file.name]))
                audits.append(offbeat("audit", file.name))
        assert all(audit.output["tokens"] == tokens and audit.output["cause"] == "drift" for audit in audits)

        parse_seconds = statistics.median(parse.seconds for parse in parses)
        audit_seconds = statistics.median(audit.seconds for audit in audits)
        peak_megabytes = max(audit.peak_megabytes for audit in audits)
        yield [
            f"{tokens:,}",
            str(length),
            f"{parse_seconds:.2f}",
            f"{audit_seconds:.2f}",
            f"{audit_seconds / parse_seconds:.1f}x",
            f"{peak_megabytes:.0f}",
        ]


if __name__ == "__main__":
    print_machine()
    print_table(["Tokens", "Sequence length", "Parsing, s", "Audit, s", "Ratio", "Peak MB"], benchmark_rows())
