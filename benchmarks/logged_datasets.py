"""Records the datasets that offline RL and off-policy evaluation are measured on. They are kept for later runs.

One online run on each task leaves 20 policies. `medium` is sampled from the one nearest to halfway between the first
and the best, and `replay` from each of those up to it in turn, as that run's replay buffer would have been.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from harness import HERE

import offbeat

HOME = HERE / ".peers" / "logs"
TRANSITIONS, ONLINE_STEPS, SNAPSHOTS, RANKED = 200_000, 100_000, 20, 8
ALGOS = {"HalfCheetah-v5": "sac", "Hopper-v5": "sac", "LunarLander-v3": "dqn"}
BOILER = f"{HERE.parent}/examples/boiler.py:Boiler"
NAMES = [*(f"{env}/{kind}" for env in ALGOS for kind in ("medium", "replay")), "Boiler/noisy"]


@dataclass(frozen=True)
class Dataset:
    path: Path
    env: str
    policies: list[Any]
    """Of mixed quality, to be ranked."""


def dataset(name: str) -> Dataset:
    env, kind = name.split("/")
    path = HOME / env / f"{kind}.npz"
    path.parent.mkdir(parents=True, exist_ok=True)
    if env == "Boiler":
        if not path.exists():
            _record([BOILER.replace(":Boiler", ":Operator")], BOILER, path)
        settings = [(64, 0), (58, 0), (70, 0), (52, 0), (64, 60), (58, 100), (64, -60), (70, -40)]
        return Dataset(path, BOILER, [_boiler_controller(*pair) for pair in settings])

    returns = _train_online(env)
    snapshots, values = list(returns), np.array(list(returns.values()))
    medium = int(np.abs(values[: values.argmax() + 1] - (values[0] + values.max()) / 2).argmin())
    if not path.exists():
        _record(snapshots[: medium + 1] if kind == "replay" else [snapshots[medium]], env, path)
    return Dataset(
        path, env, [snapshots[index] for index in np.linspace(0, len(snapshots) - 1, RANKED).round().astype(int)]
    )


def _boiler_controller(celsius: float, kw_per_euro: float) -> Any:
    return lambda obs: np.clip([31 + 2.5 * (celsius - obs[0]) + kw_per_euro * (0.25 - obs[2])], 0, 60)


def _train_online(env: str) -> dict[str, float]:
    """Each snapshot's file and its return."""
    folder = HOME / env
    if not (folder / "returns.json").exists():

        def keep(row: dict[str, Any], run: Any) -> None:
            index = row["steps"] * SNAPSHOTS // ONLINE_STEPS
            if index and not (file := folder / f"policy-{index:02d}.safetensors").exists():
                run.policy.save(file, {"steps": row["steps"]})

        offbeat.train(env, algo=ALGOS[env], steps=ONLINE_STEPS, out=folder / "online", callback=keep, progress=False)
        files = sorted(folder.glob("policy-*.safetensors"))
        returns = {file.name: offbeat.evaluate(file, env=env, episodes=5).mean_return for file in files}
        (folder / "returns.json").write_text(json.dumps(returns))
    return {str(folder / name): value for name, value in json.loads((folder / "returns.json").read_text()).items()}


def _record(policies: list[Any], env: str, path: Path) -> None:
    """Whole episodes, with an equal share of the transitions from each policy."""
    parts, steps, scratch = [], 0, path.with_name(f"{path.stem}-part.npz")
    while steps < TRANSITIONS:
        policy = policies[steps * len(policies) // TRANSITIONS]
        scratch.unlink(missing_ok=True)
        steps += offbeat.record(policy, env=env, episodes=4, seed=len(parts), deterministic=False, out=scratch).steps
        parts.append(dict(np.load(scratch)))
    scratch.unlink()
    np.savez(path, **{key: np.concatenate([part[key] for part in parts]) for key in parts[0]})


if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        print(name, offbeat.inspect(dataset(name).path).returns, flush=True)
