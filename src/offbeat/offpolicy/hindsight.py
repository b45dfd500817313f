"""Hindsight experience replay (Andrychowicz et al., 2017): learning from a transition under a goal achieved later.

Under the new goal the reward is computed afresh, and so is the termination. A real episode that ended by reaching its
goal would have gone on, while one that ended in any other way, such as a crash, ends there whatever the goal.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from offbeat.envs.layout import Leaves
from offbeat.errors import RewardError
from offbeat.offpolicy.goals import ACHIEVED, DESIRED, REWARD, TERMINATED, GoalFunction, describe_wrong_reward
from offbeat.offpolicy.replay import ReplayBuffer, Transitions
from offbeat.policies.spec import PolicySpec
from offbeat.storage import Tensors


class Hindsight:
    """Relabels transitions. Their `extras` are the numbers of `info` that rewards need, then a flag for failure."""

    def __init__(self, spec: PolicySpec, functions: Mapping[str, GoalFunction], fraction: float) -> None:
        paths = [leaf.path for leaf in spec.preprocessor.output_layout.leaves]
        self._achieved, self._desired = paths.index((ACHIEVED,)), paths.index((DESIRED,))
        self._goal = next(leaf for leaf in spec.obs.leaves if leaf.path == (DESIRED,))
        self._functions, self._fraction = functions, fraction
        self.info_keys = functions[REWARD].info_keys
        self._successes = np.zeros(2, np.int64)
        """How many real steps reached their goal and went on, and how many reached it and terminated."""

    @property
    def success_terminates(self) -> bool:
        """Without `compute_terminated` to say so, only real episodes can show it."""
        went_on, terminated = self._successes
        return bool(not went_on and (terminated or TERMINATED in self._functions))

    def annotate(self, transitions: Transitions, is_success: np.ndarray, source_name: str) -> Transitions:
        """Check the real rewards, and append the flag for failure to the `extras`.

        `is_success` is (T, N), and true where `info` said so at the end of an episode.
        """
        steps = transitions.valid & transitions.is_whole
        achieved, info = transitions.next_obs[self._achieved][steps], transitions.extras[steps]
        desired, desired_before = (obs[self._desired][steps] for obs in (transitions.next_obs, transitions.obs))
        failed = np.zeros_like(steps)
        if steps.any():
            rewards = [self._call(REWARD, achieved, goals, info) for goals in (desired, desired_before)]
            if problem := describe_wrong_reward(transitions.rewards[steps], *rewards):
                raise RewardError(f"In {source_name}, {problem}")
            is_reached, terminated = (
                self._is_reached(achieved, desired, info, rewards[0]),
                transitions.terminated[steps],
            )
            self._successes += np.bincount(terminated[is_reached], minlength=2)
            failed[steps] = terminated & ~is_reached & ~is_success[steps]
        return replace(transitions, extras=np.dstack([transitions.extras, failed]))

    def relabel(
        self,
        replay: ReplayBuffer,
        window: np.ndarray,
        envs: np.ndarray,
        rewards: np.ndarray,
        terminated: np.ndarray,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give some windows of rows, (batch size, n), a new goal, and overwrite their `rewards` and `terminated`.

        Return the indices of those windows, and their goals.
        """
        chosen = np.flatnonzero(rng.random(len(window)) < self._fraction)
        window, envs, achieved_column = window[chosen], envs[chosen], f"obs.{self._achieved}"
        future_rows = rng.integers(window[:, 0] + 1, replay.last_rows(window[:, 0], envs), endpoint=True)
        goals = replay.read(achieved_column, future_rows, envs)
        if len(chosen):
            rows, step_envs = window.ravel(), envs.repeat(window.shape[1])
            achieved, desired = replay.read(achieved_column, rows + 1, step_envs), goals.repeat(window.shape[1], axis=0)
            extras = replay.read("extras", rows, step_envs)
            info, ends = extras[:, :-1], extras[:, -1] != 0
            new_rewards = self._call(REWARD, achieved, desired, info)
            if self.success_terminates:
                ends |= self._is_reached(achieved, desired, info, new_rewards)
            rewards[chosen], terminated[chosen] = new_rewards.reshape(window.shape), ends.reshape(window.shape)
        return chosen, goals

    def set_goals(self, obs: Leaves, indices: np.ndarray, goals: np.ndarray) -> None:
        """Write the flat `goals` into every frame of these observations."""
        desired = obs[self._desired]
        desired.reshape(len(desired), -1, goals.shape[1])[indices] = goals[:, None]

    def with_goals_achieved(self, obs: Leaves) -> Leaves:
        """The observations, had they been aiming for what they achieved."""
        return [obs[self._achieved] if index == self._desired else leaf for index, leaf in enumerate(obs)]

    def tensors(self) -> Tensors:
        return {"successes": self._successes}

    def restore(self, saved: Tensors) -> None:
        self._successes = saved["successes"]

    def _is_reached(
        self, achieved: np.ndarray, desired: np.ndarray, info: np.ndarray, rewards: np.ndarray
    ) -> np.ndarray:
        if TERMINATED in self._functions:
            return self._call(TERMINATED, achieved, desired, info) != 0
        return rewards == self._call(REWARD, achieved, achieved, info)

    def _call(self, name: str, achieved: np.ndarray, desired: np.ndarray, info: np.ndarray) -> np.ndarray:
        shape = (len(info), *self._goal.shape)
        results = self._functions[name](achieved.reshape(shape), desired.reshape(shape), info)
        if not (is_finite := np.isfinite(results)).all():
            row = is_finite.argmin()
            raise RewardError(
                f"{name} gives {results[row]} for the {ACHIEVED} {achieved[row]!s:.100} and the {DESIRED} "
                f"{desired[row]!s:.100}. --her needs a finite number for any goal that was achieved."
            )
        return results
