"""Random tabular problems and contextual bandits, with logs and with any policy's exact value."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Columns = dict[str, np.ndarray]


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def draw(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (probabilities.cumsum(axis=1)[:, :-1] <= rng.random((len(probabilities), 1))).sum(axis=1)


@dataclass(frozen=True)
class TabularProblem:
    """A policy is (states, actions). Episodes begin in a uniformly random state."""

    transitions: np.ndarray
    """(states, actions, states + 1), where the last outcome is a termination."""
    rewards: np.ndarray
    horizon: int
    reward_noise: float = 0.5

    @staticmethod
    def random(
        rng: np.random.Generator, states: int, actions: int, horizon: int, *, terminates: bool
    ) -> "TabularProblem":
        stops = rng.uniform(0, 0.2, (states, actions, 1)) * terminates
        moves = rng.dirichlet(np.full(states, 0.4), (states, actions))
        return TabularProblem(
            np.concatenate([moves * (1 - stops), stops], axis=2), rng.normal(0.5, 1, (states, actions)), horizon
        )

    def value(self, policy: np.ndarray | None, gamma: float = 1.0) -> float:
        """By backward induction. Without a policy, it is the best one's."""
        values = np.zeros(len(self.rewards))
        for _ in range(self.horizon):
            q_values = self.rewards + gamma * self.transitions[:, :, :-1] @ values
            values = q_values.max(axis=1) if policy is None else (policy * q_values).sum(axis=1)
        return float(values.mean())

    def log(self, policy: np.ndarray, episodes: int, rng: np.random.Generator) -> Columns:
        n_states, steps = len(self.rewards), []
        episode, state = np.arange(episodes), rng.integers(n_states, size=episodes)
        for time in range(self.horizon):
            action = draw(policy[state], rng)
            following = draw(self.transitions[state, action], rng)
            terminated = following == n_states
            steps.append({
                "episode": episode,
                "obs": state,
                "action": action,
                "reward": self.rewards[state, action] + self.reward_noise * rng.standard_normal(len(state)),
                "terminated": terminated,
                "truncated": ~terminated & (time == self.horizon - 1),
                "action_prob": policy[state, action],
            })  # fmt: skip
            episode, state = episode[~terminated], following[~terminated]
        order = np.concatenate([step["episode"] for step in steps]).argsort(kind="stable")
        return {name: np.concatenate([step[name] for step in steps])[order] for name in steps[0]}


@dataclass(frozen=True)
class Bandit:
    """Clicks, in standard normal contexts. A policy maps (rows, features) to probabilities."""

    weights: np.ndarray
    """(features, actions)"""
    bias: float

    def click_rates(self, contexts: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-contexts @ self.weights - self.bias))

    def value(self, policy: Callable[[np.ndarray], np.ndarray]) -> float:
        """The mean over a million contexts, whose error is far below any estimate's."""
        contexts = np.random.default_rng(0).standard_normal((1_000_000, len(self.weights)))
        return float((policy(contexts) * self.click_rates(contexts)).sum(axis=1).mean())

    def log(self, policy: Callable[[np.ndarray], np.ndarray], rows: int, rng: np.random.Generator) -> Columns:
        contexts = rng.standard_normal((rows, len(self.weights)))
        probabilities = policy(contexts)
        chosen = np.arange(rows), draw(probabilities, rng)
        clicks = rng.random(rows) < self.click_rates(contexts)[chosen]
        return {"obs": contexts, "action": chosen[1], "reward": clicks * 1.0, "propensity": probabilities[chosen]}
