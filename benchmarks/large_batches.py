"""PPO's steps a second on 1,024 NumPy cart-poles: beside rejax, and on one rank and two, with a core for each."""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness import HERE, measure, metrics, peer_python, print_machine, print_table
from sealed import sealed

ENVS, ROLLOUT_STEPS, EPOCHS, MINIBATCH_SIZE, STEPS = 1024, 32, 2, 2048, 60 * 1024 * 32


def offbeat_rate(ranks: int = 1, cores: int | None = None, source: str = "", scale: int = 1) -> float:
    """Each rank has `scale / ranks` times the copies and the minibatch. `source` is another checkout's `src`."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--steps={STEPS * scale}", f"--rollout-steps={ROLLOUT_STEPS}", f"--epochs={EPOCHS}", f"--out={out}"]
        flags += [f"--minibatch-size={MINIBATCH_SIZE * scale}", "--target-kl=none", "--final-episodes=0", "--json"]
        flags += ["--env-kwargs", json.dumps({"num_envs": ENVS * scale // ranks})]
        train = ["-m", "offbeat", "train", f"{HERE / 'simulators' / 'batched.py'}:cartpoles", *flags]
        if ranks == 1:
            measure([sys.executable, *train], {"PYTHONPATH": source} if source else None, cores)
        else:
            with sealed([*launcher, *train]) as (command, env):
                measure(command, env | {"GLOO_SOCKET_IFNAME": "lo"}, cores)
        first, *_, last = metrics(out)
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def separate_runs_rate() -> float:
    """Two runs at once that exchange nothing: the most that two ranks could get from these cores."""

    def on_core(core: int) -> float:
        os.sched_setaffinity(0, {core})  # of this thread, which the run inherits
        return offbeat_rate()

    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(on_core, sorted(os.sched_getaffinity(0))[:2]))


def rejax_rate() -> float:
    job = {"env": "CartPole-v1", "envs": ENVS, "rollout_steps": ROLLOUT_STEPS, "epochs": EPOCHS, "seed": 0}
    job |= {"minibatch_size": MINIBATCH_SIZE, "steps": STEPS}
    return measure([peer_python("rejax"), HERE / "peers" / "rejax_ppo.py", json.dumps(job)]).output["rate"]


def compare(runners: dict[str, Callable[[], float]], repeats: int) -> None:
    """In turns, so that a slow spell of the machine falls on everyone. Ratios are to the first."""
    turns = [[runner() for runner in runners.values()] for _ in range(repeats)]
    rates = [statistics.median(samples) for samples in zip(*turns, strict=True)]
    rows = ([name, f"{rate:,.0f}", f"{rate / rates[0]:.2f}"] for name, rate in zip(runners, rates, strict=True))
    print_table(["", "Steps/s", "Ratio"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["peers", "ranks"], help="peers, ranks")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--against", type=os.path.abspath, metavar="SRC", help="also time another checkout's src")
    arguments = parser.parse_args()
    print_machine()
    if "peers" in arguments.tables:
        other = {"the other checkout": partial(offbeat_rate, source=arguments.against)} if arguments.against else {}
        compare({"rejax": rejax_rate, "offbeat": offbeat_rate, **other}, arguments.repeats)
    if "ranks" in arguments.tables:
        runners = {
            "one rank on one core": partial(offbeat_rate, cores=1),
            "two ranks, each with that work": partial(offbeat_rate, ranks=2, cores=2, scale=2),
            "two ranks, each with half": partial(offbeat_rate, ranks=2, cores=2),
            "two separate runs": separate_runs_rate,
        }
        compare(runners, arguments.repeats)
