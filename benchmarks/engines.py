"""Times a PPO update on each engine, by network size. The rule of `--engine auto` comes from these results."""

import statistics
import tempfile
from collections.abc import Iterator

from harness import metrics, offbeat, print_machine, print_table

CASES = (
    ("64,64", 128),
    ("64,64", 2048),
    ("256,256", 128),
    ("256,256", 2048),
    ("512,512,512", 512),
    ("1024,1024", 512),
)


def update_milliseconds(engine: str, hidden: str, minibatch_size: int) -> float:
    """The median duration of an update, leaving out the first, which loads or compiles the kernels."""
    settings = {"engine": engine, "hidden": hidden, "minibatch_size": minibatch_size, "target_kl": "none"}
    with tempfile.TemporaryDirectory() as out:
        offbeat("train", "Pendulum-v1", out=out, envs=16, rollout_steps=128, epochs=4, steps=6 * 2048, **settings)
        return 1000 * statistics.median(row["update_seconds"] for row in metrics(out)[1:])


def table_rows() -> Iterator[list[str]]:
    for hidden, minibatch_size in CASES:
        fused, torch = (update_milliseconds(engine, hidden, minibatch_size) for engine in ("fused", "torch"))
        yield [hidden, str(minibatch_size), f"{fused:.0f}", f"{torch:.0f}", f"{torch / fused:.1f}x"]


if __name__ == "__main__":
    print_machine()
    print_table(["Hidden layers", "Minibatch", "fused", "torch", "fused is faster by"], table_rows())
