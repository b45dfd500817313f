"""Four more simulators with controllers. Defaults were not tuned on these, but Tanks did rule one candidate out."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class Fares(gym.Env):
    """Price 100 seats in dollars, on each of the 20 days before a flight. Late buyers will pay more."""

    observation_space = spaces.Box(0, 100, (2,), np.float32)
    action_space = spaces.Box(0, 2000, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.seats, self.days_left = 100, 20
        return np.float32([self.seats, self.days_left]), {}

    def step(self, action: Any) -> Step:
        fare, usual_budget = float(action[0]), 300 - 9 * self.days_left
        sold = min(self.seats, self.np_random.poisson(20 * math.exp(-fare / usual_budget)))
        self.seats, self.days_left = self.seats - sold, self.days_left - 1
        is_over = not (self.seats and self.days_left)
        return np.float32([self.seats, self.days_left]), fare * sold, is_over, False, {}


def run_out_fare(obs: np.ndarray) -> np.ndarray:
    """The fare at which the seats would sell evenly over the days that are left, or the monopoly's if that is more."""
    seats, days_left = obs
    return np.float32([(300 - 9 * days_left) * max(1, math.log(20 * days_left / seats))])


class HeatPump(gym.Env):
    """Heat a house for a week of quarter-hours, in kW. Power costs most in the evening, and people are out by day."""

    observation_space = spaces.Dict(
        clock=spaces.Box(-1, 1, (2,), np.float32),
        occupied=spaces.Discrete(2),
        tariff=spaces.Box(0, 1, (1,), np.float32),
        temperatures=spaces.Box(-40, 60, (3,), np.float32),
    )
    action_space = spaces.Box(0, 10, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.air = self.walls = self.np_random.uniform(18, 22)
        self.t, self.weather = 0, self.np_random.uniform(-2, 10)
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        power, outside, to_walls = float(action[0]), self._outside(), 1.5 * (self.air - self.walls)
        self.air += (power * (3 + 0.06 * outside) - to_walls - 0.15 * (self.air - outside)) / 12
        self.walls += (to_walls - 0.1 * (self.walls - outside)) / 60
        bill = power * self._tariff() / 4
        self.t, self.weather = self.t + 1, self.weather + self.np_random.normal(0, 0.1)
        discomfort = max(0.0, abs(self.air - 21) - 1) if self._is_occupied() else 0.0
        return self._observe(), -bill - 0.3 * discomfort, False, self.t == 672, {}

    def _outside(self) -> float:
        return self.weather - 4 * math.cos(2 * math.pi * (self.t - 16) / 96)

    def _tariff(self) -> float:
        return 0.55 if 68 <= self.t % 96 < 84 else 0.12 if self.t % 96 < 24 else 0.25

    def _is_occupied(self) -> bool:
        return not 34 <= self.t % 96 < 68

    def _observe(self) -> dict[str, Any]:
        phase = 2 * math.pi * self.t / 96
        return {
            "clock": np.float32([math.sin(phase), math.cos(phase)]),
            "occupied": int(self._is_occupied()),
            "tariff": np.float32([self._tariff()]),
            "temperatures": np.float32([self.air, self.walls, self._outside()]),
        }


def thermostat(obs: dict[str, Any]) -> np.ndarray:
    air, _, outside = obs["temperatures"]
    return np.float32([np.clip(0.075 * (20.3 - outside) + 2 * (20.3 - air), 0, 10)])


class Tanks(gym.Env):
    """Bring the lower two of four coupled tanks to their levels in cm, by two pumps' volts (Johansson, 2000)."""

    observation_space = spaces.Box(-np.inf, np.inf, (6,), np.float32)
    action_space = spaces.Box(0, 12, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.levels = self.np_random.uniform((6, 6, 1, 1), (16, 16, 2, 2)).tolist()
        self.setpoints, self.t = self.np_random.uniform(10, 14, 2).tolist(), 0
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        first, second = 3.33 * float(action[0]), 3.35 * float(action[1])
        outlets = (0.071, 0.057, 0.071, 0.057)
        out = [area * math.sqrt(2 * 981 * level) for area, level in zip(outlets, self.levels, strict=True)]
        into = (0.7 * first + out[2], 0.6 * second + out[3], 0.4 * second, 0.3 * first)
        self.levels = [
            min(max(level + 3 * (inflow - outflow) / area, 0), 30)
            for level, inflow, outflow, area in zip(self.levels, into, out, (28, 32, 28, 32), strict=True)
        ]
        self.t += 1
        error = sum((level - setpoint) ** 2 for level, setpoint in zip(self.levels, self.setpoints, strict=False))
        return self._observe(), -error - 0.02 * float(action @ action), False, self.t == 200, {}

    def _observe(self) -> np.ndarray:
        return np.float32([*(self.levels + self.np_random.normal(0, 0.05, 4)), *self.setpoints])


class TwoPILoops:
    """One loop for each pump and the tank under it."""

    def __init__(self) -> None:
        self.integral = np.full(2, 3.0)

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        error = obs[4:] - obs[:2]
        volts = np.clip(self.integral + 2 * error, 0, 12)
        self.integral += np.where((volts > 0) & (volts < 12), 0.1 * error, 0)
        return np.float32(volts)


class Dispatch(gym.Env):
    """Send each of 500 jobs to one of five servers of unequal speed, or turn it away. Jobs cost while they wait."""

    observation_space = spaces.Box(0, np.inf, (5,), np.float32)
    action_space = spaces.Discrete(6)
    SERVICE_RATES = np.array([0.45, 0.3, 0.2, 0.1, 0.05])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.queues, self.t = np.zeros(5, np.float32), 0
        return self.queues.copy(), {}

    def step(self, action: int) -> Step:
        is_rejected = action == 5
        if not is_rejected:
            self.queues[action] += 1
        self.queues = np.maximum(self.queues - (self.np_random.random(5) < self.SERVICE_RATES), 0)
        self.t += 1
        return self.queues.copy(), -float(self.queues.sum()) - 25 * is_rejected, False, self.t == 500, {}


def shortest_delay(obs: np.ndarray) -> int:
    """The server with the shortest expected delay, unless that delay costs more than half a rejection."""
    delays = (obs + 1) / Dispatch.SERVICE_RATES
    return int(delays.argmin()) if delays.min() < 12.5 else 5
