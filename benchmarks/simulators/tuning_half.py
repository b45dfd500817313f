"""Four simulators as a practitioner would write them, each with a controller. PPO's defaults were tuned on these."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class Inventory(gym.Env):
    """Order stock for a year of days. Orders take three days, demand peaks at weekends, and unmet demand is lost."""

    observation_space = spaces.Box(0, np.inf, (6,), np.float32)
    action_space = spaces.Box(0, 500, (1,), np.float32)
    DEMAND_BY_WEEKDAY = (30, 30, 32, 36, 50, 75, 55)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.day, self.stock, self.on_order = 0, self.np_random.uniform(40, 120), [40.0, 40.0, 40.0]
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        order = float(action[0])
        self.stock += self.on_order.pop(0)
        self.on_order.append(order)
        demand = self.np_random.gamma(9, self.DEMAND_BY_WEEKDAY[self.day % 7] / 9)
        sold = min(self.stock, demand)
        self.stock = min(self.stock - sold, 1000)
        self.day += 1
        profit = 12 * sold - 7 * order - 0.5 * self.stock - 2 * (demand - sold)
        return self._observe(), profit, False, self.day == 365, {"lost_sales": demand - sold}

    def _observe(self) -> np.ndarray:
        return np.float32([self.stock, *self.on_order, self.day % 7, self.DEMAND_BY_WEEKDAY[(self.day + 3) % 7]])


def base_stock(obs: np.ndarray) -> np.ndarray:
    """Order up to the demand that is expected until the order has arrived, with a safety stock."""
    expected = sum(Inventory.DEMAND_BY_WEEKDAY[(int(obs[4]) + ahead) % 7] for ahead in range(4))
    return np.float32([np.clip(expected + 30 - obs[:4].sum(), 0, 500)])


class Battery(gym.Env):
    """Trade a 2,000 kWh battery on hourly prices for a week. The action is kW, positive to discharge."""

    observation_space = spaces.Dict(
        charge=spaces.Box(0, 2000, (1,), np.float32),
        hour=spaces.Discrete(24),
        price=spaces.Box(-np.inf, np.inf, (1,), np.float32),
    )
    action_space = spaces.Box(-500, 500, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.hour, self.charge, self.surprise = 0, self.np_random.uniform(0, 1000), 0.0
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        power = min(max(float(action[0]), (self.charge - 2000) / 0.95), 0.95 * self.charge)
        self.charge -= power / 0.95 if power > 0 else 0.95 * power
        profit = power * self._price() / 1000 - 0.004 * abs(power)
        self.hour, self.surprise = self.hour + 1, 0.8 * self.surprise + self.np_random.normal(0, 10)
        return self._observe(), profit, False, self.hour == 168, {}

    def _price(self) -> float:
        """In dollars per MWh, with a peak in the morning and a higher one in the evening."""
        hour = self.hour % 24
        return 45 + 30 * math.exp(-((hour - 8) ** 2) / 6) + 70 * math.exp(-((hour - 19) ** 2) / 8) + self.surprise

    def _observe(self) -> dict[str, Any]:
        charge = min(max(self.charge, 0), 2000)
        return {"charge": np.float32([charge]), "hour": self.hour % 24, "price": np.float32([self._price()])}


def price_thresholds(obs: dict[str, Any]) -> np.ndarray:
    price = obs["price"][0]
    return np.float32([500 if price > 85 else -500 if price < 45 else 0])


class Reactor(gym.Env):
    """Hold an exothermic stirred tank at a concentration, by its coolant's temperature in kelvin. It can run away."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = spaces.Box(250, 350, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.concentration, self.temperature = self.np_random.uniform((0.8, 318), (0.9, 326))
        self.setpoint, self.t = self.np_random.uniform(0.8, 0.92), 0
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        coolant, feed_temperature = float(action[0]), 350 + self.np_random.normal(0, 2)
        for _ in range(4):
            rate = min(7.2e10 * math.exp(-8750 / self.temperature), 30) * self.concentration
            cooling = 2.09 * (self.temperature - coolant)
            self.concentration += 0.025 * (1 - self.concentration - rate)
            self.temperature += 0.025 * (feed_temperature - self.temperature + 209 * rate - cooling)
        self.t += 1
        if self.t % 50 == 0:
            self.setpoint = self.np_random.uniform(0.8, 0.92)
        loss = 100 * abs(self.concentration - self.setpoint) + 0.1 * max(0.0, self.temperature - 345)
        return self._observe(), -loss, False, self.t == 150, {}

    def _observe(self) -> np.ndarray:
        return np.float32([self.concentration, self.temperature, self.setpoint])


def cascade(obs: np.ndarray) -> np.ndarray:
    """Proportional loops for the concentration and then the temperature, around the setpoint's steady state."""
    concentration, temperature, setpoint = obs
    steady_temperature = 8750 / math.log(7.2e10 * setpoint / (1 - setpoint))
    steady_coolant = steady_temperature - (350 - steady_temperature + 209 * (1 - setpoint)) / 2.09
    wanted_temperature = steady_temperature + 100 * (concentration - setpoint)
    return np.float32([np.clip(steady_coolant + 2 * (wanted_temperature - temperature), 250, 350)])


class Staffing(gym.Env):
    """Choose how many of 30 agents answer calls, every 10 minutes for a week. Waiting and changing shifts both cost."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = spaces.Discrete(31)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.t, self.waiting, self.agents = 0, 0, 3
        return self._observe(), {}

    def step(self, action: int) -> Step:
        arrivals, capacity = self.np_random.poisson(self._arrival_rate()), self.np_random.poisson(2 * action)
        waiting = max(0, self.waiting + arrivals - capacity)
        abandoned = self.np_random.binomial(waiting, 0.05)
        expense = 4 * action + 2 * waiting + 15 * abandoned + abs(action - self.agents)
        self.t, self.waiting, self.agents = self.t + 1, waiting - abandoned, action
        return self._observe(), -float(expense), False, self.t == 1008, {}

    def _arrival_rate(self) -> float:
        return 11 - 8 * math.cos(2 * math.pi * self.t / 144)

    def _observe(self) -> np.ndarray:
        return np.float32([self.waiting, self.agents, self._arrival_rate()])


def square_root_staffing(obs: np.ndarray) -> int:
    waiting, _, arrival_rate = obs
    load = (arrival_rate + waiting / 2) / 2
    return min(30, round(load + 0.25 * math.sqrt(load)))
