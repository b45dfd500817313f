"""A plant in physical units: a hot-water tank, and the noisy controller that runs it today.

`python examples/boiler.py history.csv` writes 300 days of its logs. The simulator is there only to make them.
"""

import csv
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

STEPS_PER_DAY, HOURS_PER_STEP = 96, 0.25
MAX_POWER_KW, KWH_PER_KELVIN = 60.0, 4.0
COMFORT_CELSIUS = 55.0


class Boiler(gym.Env):
    """An episode is a day. The reward, in euros, is minus the electricity's cost and a penalty for cold water."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = spaces.Box(0.0, MAX_POWER_KW, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.celsius, self.demand_kw = self.np_random.uniform(52, 68), self.np_random.uniform(10, 26)
        self.price, self.steps = self.np_random.uniform(0.1, 0.4), 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        power_kw, rng = float(action[0]), self.np_random
        loss_kw = 0.3 * (self.celsius - 20)
        self.celsius += (power_kw - self.demand_kw - loss_kw) * HOURS_PER_STEP / KWH_PER_KELVIN
        cost = self.price * power_kw * HOURS_PER_STEP + 0.3 * max(0.0, COMFORT_CELSIUS - self.celsius)
        self.demand_kw = max(0.0, self.demand_kw + 0.1 * (18 - self.demand_kw) + rng.normal(0, 2))
        self.price = max(0.02, self.price + 0.1 * (0.25 - self.price) + rng.normal(0, 0.045))
        self.steps += 1
        return self._observe(), -cost, False, self.steps >= STEPS_PER_DAY, {}

    def _observe(self) -> np.ndarray:
        return np.array([self.celsius, self.demand_kw, self.price])


def thermostat(obs: np.ndarray, target_celsius: float = 64.0) -> np.ndarray:
    """Hold a temperature, whatever the price."""
    return np.clip([31 + 2.5 * (target_celsius - obs[0])], 0, MAX_POWER_KW)


class Operator:
    """Today's practice: each day has its own target, and the power is nudged by hand."""

    def __init__(self, seed: int | None = None) -> None:
        self.rng = np.random.default_rng(np.random.randint(2**31) if seed is None else seed)  # noqa: NPY002
        self.target_celsius = self.rng.uniform(56, 72)

    def act(self, obs: np.ndarray) -> np.ndarray:
        return np.clip(thermostat(obs, self.target_celsius) + self.rng.normal(0, 8), 0, MAX_POWER_KW)


def write_history(path: str, days: int = 300) -> None:
    env = Boiler()
    with Path(path).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["day", "celsius", "demand_kw", "price", "power_kw", "euros"])
        for day in range(days):
            (obs, _), operator = env.reset(seed=day), Operator(seed=days + day)
            for _ in range(STEPS_PER_DAY):
                power = operator.act(obs)
                next_obs, reward, *_ = env.step(power)
                writer.writerow([day, *np.round([*obs, *power, reward], 4)])
                obs = next_obs


if __name__ == "__main__":
    write_history(sys.argv[1])
