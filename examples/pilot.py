"""A PD controller for docking.py: safe, but slow. Clone it, then let PPO make it quick.

offbeat record examples/pilot.py:steer --env examples/docking.py:Docking --out flights.csv
"""

import numpy as np


def steer(obs: dict[str, np.ndarray]) -> np.ndarray:
    return np.clip(-0.5 * obs["position"] - 1.6 * obs["velocity"], -1, 1)
