"""SAC's and DQN's updates against the machine's rate for square matrices, and the cost of a full replay buffer."""

import contextlib
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import HERE, metrics, offbeat, print_machine, print_table

from offbeat import registry, settings
from offbeat.dqn import method as dqn
from offbeat.offpolicy.engine import Batches, UpdatePlan, initial_state
from offbeat.offpolicy.replay import bytes_per_row
from offbeat.policies.spec import PolicySpec
from offbeat.runs.folder import RunFolder
from offbeat.sac import method as sac

ALGORITHMS = {"sac": sac.RECIPE.algorithm, "dqn": dqn.RECIPE.algorithm}
WORK = [("HalfCheetah-v5", "sac"), ("Pendulum-v1", "sac"), (f"{HERE / 'bit_flipping.py'}:BitFlipping", "dqn")]
BATCHES, REPEATS, SIDE = 32, 15, 2048


def seconds_of(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def flops_per_update(spec: PolicySpec, batch_size: int, actor_every: int) -> float:
    """Of the matrix products alone. No gradient goes back to the observation."""

    def cost(sizes: tuple[int, ...]) -> int:
        return 2 * batch_size * sum(n_in * n_out for n_in, n_out in itertools.pairwise(sizes))

    actor = spec.sizes("actor")
    if spec.head == "q_values":
        return 4 * cost(actor) + cost(actor[1:])
    critic = spec.sizes("critic")
    critic_step = cost(actor) + 2 * (3 * cost(critic) + cost(critic[1:]))
    actor_step = 2 * cost(actor) + cost(actor[1:]) + 2 * (cost(critic) + cost((spec.action.width, *critic[1:])))
    return critic_step + actor_step / actor_every


def random_batches(spec: PolicySpec, batch_size: int, rng: np.random.Generator) -> Batches:
    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal((BATCHES, batch_size, *shape), np.float32)

    n_features, n_continuous, no_masks = spec.encoded_width, spec.action.n_continuous, normal(0).astype(bool)
    actions = np.tanh(normal(n_continuous)) if n_continuous else (normal(1) > 0).astype(np.float32)
    observations, noise = (normal(n_features), normal(n_features)), (normal(n_continuous), normal(n_continuous))
    return Batches(
        *observations,
        actions,
        normal() / 20,
        np.full_like(normal(), 0.99),
        no_masks,
        no_masks,
        normal(0),
        *noise,
        normal(0),
    )


def update_rows() -> Iterator[list[str]]:
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((SIDE, SIDE), np.float32)
    for env, algo in WORK:
        with tempfile.TemporaryDirectory() as out:
            offbeat("train", env, out=out, algo=algo, steps=64)
            record = json.loads(RunFolder(Path(out)).config.read_text())
        config = settings.resolve_config(registry.get_method(algo).config, record["settings"])
        spec, algorithm = PolicySpec.from_json(record["policy"]), ALGORITHMS[algo]
        state = initial_state(algorithm.initial_weights(config, spec, rng))
        work = random_batches(spec, config.batch_size, rng), UpdatePlan(0, config.learning_rate)

        seconds: dict[str, list[float]] = {"fused": [], "torch": [], "matrix": []}
        for _ in range(REPEATS):
            seconds["matrix"].append(min(seconds_of(np.matmul, matrix, matrix) for _ in range(2)))
            time.sleep(0.3)  # for BLAS's idle threads to stop spinning
            for name in ("fused", "torch"):
                with contextlib.closing(algorithm.make_engine(replace(config, engine=name), spec, state, 0)) as engine:
                    engine.update(*work)
                    seconds[name].append(seconds_of(engine.update, *work) / BATCHES)
        fused, in_torch, square = map(statistics.median, seconds.values())
        flops, matrix_rate = (
            flops_per_update(spec, config.batch_size, getattr(config, "actor_every", 1)),
            2 * SIDE**3 / square,
        )
        yield [
            record["env_name"].rpartition(":")[2],
            algo,
            f"{flops / 1e9:.3f}",
            f"{1e3 * fused:.2f}",
            f"{matrix_rate / 1e9:.0f}",
            f"{flops / fused / matrix_rate:.0%}",
            f"{1e3 * in_torch:.2f}",
        ]


def replay_rows(env: str = "HalfCheetah-v5", size: int = 1_000_000) -> Iterator[list[str]]:
    """Fill the buffer without learning, and time the updates that follow, with their sampling."""
    for filled in (5000, size):
        with tempfile.TemporaryDirectory() as out:
            flags = {"steps": filled + 4000, "learning_starts": filled, "update_ratio": 1, "log_every": 250}
            run = offbeat("train", env, out=out, algo="sac", replay_size=size, **flags)
            rows = [row for row in metrics(out) if row["updates"]]
            spec = PolicySpec.from_json(RunFolder(Path(out)).read_config()["policy"])
            resumed = offbeat("resume", out, steps=filled + 4100)
        times = [
            row["update_seconds"] / (row["updates"] - before["updates"]) for before, row in itertools.pairwise(rows)
        ]
        megabytes = filled * bytes_per_row(spec, n_extras=0) / 2**20
        peaks = (f"{finished.peak_megabytes - megabytes:.0f}" for finished in (run, resumed))
        yield [f"{filled:,}", f"{1e3 * statistics.median(times):.2f}", f"{megabytes:.0f}", *peaks]


if __name__ == "__main__":
    print_machine()
    # First, since a child's peak memory counts this process's, which torch will raise.
    print_table(["Transitions stored", "Update, ms", "Replay MB", "Peak MB besides", "On resuming"], replay_rows())
    header = [
        "Spaces of",
        "Algorithm",
        "GFLOP",
        "`fused` ms",
        "Square product's GFLOP/s",
        "Share of that",
        "`torch` ms",
    ]
    print_table(header, update_rows())
