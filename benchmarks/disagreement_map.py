"""Draws the ensemble's disagreement in each cell of examples/maze.py, beside the visits, from a run that explored it.

The run comes from `dreaming.py maze --keep FOLDER`, as FOLDER/maze/pure/seed-N/world.
"""

import argparse
import runpy
from pathlib import Path

import numpy as np
from harness import HERE, print_table
from PIL import Image

from offbeat.envs.layout import make_layout
from offbeat.exploration.ensemble import StateEnsemble, StateTransitions, action_vectors, state_vectors
from offbeat.storage import load_tensors

MAZE = runpy.run_path(str(HERE.parent / "examples" / "maze.py"))
PLAN = np.array([list(row) for row in MAZE["PLAN"]])
PIXELS_PER_CELL = 20
VISIT_RANGES = ((0, 0), (1, 9), (10, 99), (100, 999), (1000, 10**6))


def visits_and_disagreement(run: Path) -> tuple[np.ndarray, np.ndarray]:
    """Each has the plan's shape. The ensemble is not saved, so it is fitted to the run's replay buffer."""
    tensors, env = load_tensors(run / "checkpoint.safetensors")[0], MAZE["Maze"]()
    obs_layout, action_layout = (
        make_layout(env.observation_space, "observation"),
        make_layout(env.action_space, "action"),
    )
    places, screens = tensors["replay.obs.0"], tensors["replay.obs.1"]
    states = state_vectors(obs_layout, [places, screens])
    actions = action_vectors(action_layout, tensors["replay.action"])
    starts = np.flatnonzero(~tensors["replay.first"][1:])

    ensemble = StateEnsemble(obs_layout.width, action_layout, np.random.default_rng(0))
    ensemble.update(
        np.array([len(starts)]),
        lambda _: (starts, starts),
        lambda _, rows: StateTransitions(states[rows], actions[rows], states[rows + 1]),
    )
    cells = np.argwhere(np.ones(PLAN.shape))
    disagreement = ensemble.disagreement(state_vectors(obs_layout, [cells, np.zeros(len(cells), int)]))
    visits = np.zeros(PLAN.shape)
    np.add.at(visits, tuple(places[starts].T), 1)
    return visits, disagreement.mean(axis=1).reshape(PLAN.shape)


def panel(brightness: np.ndarray) -> np.ndarray:
    colours = np.array([40, 50, 110]) + brightness.clip(0, 1)[..., None] * np.array([215, 180, -30])
    colours[PLAN == "#"] = 245
    return colours.astype(np.uint8).repeat(PIXELS_PER_CELL, axis=0).repeat(PIXELS_PER_CELL, axis=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--out", type=Path, default=Path("disagreement.png"))
    arguments = parser.parse_args()
    visits, disagreement = visits_and_disagreement(arguments.run)
    panels = panel(np.log10(1 + visits) / 3), panel(1 + np.log10(disagreement) / 3)
    Image.fromarray(np.hstack(panels)).save(arguments.out, optimize=True)

    groups = {f"{low} to {high}": (PLAN != "#") & (low <= visits) & (visits <= high) for low, high in VISIT_RANGES}
    groups["on the noise"] = PLAN == "~"
    rows = (
        [name, cells.sum(), f"{np.median(visits[cells]):.0f}", f"{np.median(disagreement[cells]):.2g}"]
        for name, cells in groups.items()
        if cells.any()
    )
    print_table(["Visits", "Cells", "Median visits", "Median disagreement"], rows)
