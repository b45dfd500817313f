"""A user's reward function, applied to stored transitions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from offbeat.dreamer.replay import Rewarder
from offbeat.dreamer.spec import AgentSpec
from offbeat.envs.layout import Leaves
from offbeat.errors import RewardError, notify


def rewarder_of(function: Callable[[Any, Any, Any], Any], name: str, spec: AgentSpec) -> Rewarder:
    """`function` gets batches of `(obs, action, next_obs)` in a vector environment's form."""
    if spec.action_repeat > 1:
        notify(f"{name} is called once for each action chosen, so its next_obs is {spec.action_repeat} transitions on.")

    def rewards_of(before: Leaves, actions: np.ndarray, after: Leaves) -> np.ndarray:
        obs, next_obs = (spec.obs.join(spec.preprocessor.unshrink(kept)) for kept in (before, after))
        answer = function(obs, spec.action.join(spec.to_env(actions)), next_obs)
        try:
            rewards = np.asarray(answer, np.float64)
        except (TypeError, ValueError):
            rewards = np.array(np.nan)
        if rewards.shape not in ((len(actions),), (len(actions), 1)):
            found = f"shape {rewards.shape}" if rewards.ndim else f"{answer!r:.80}"
            raise RewardError(f"{name} returned {found} for {len(actions)} transitions. Return one reward for each.")
        if not (sound := np.abs(rewards.ravel()) < np.finfo(np.float32).max).all():
            raise RewardError(f"{name} returned {rewards.flat[sound.argmin()]} in row {sound.argmin()} of a batch.")
        return rewards.ravel()

    return rewards_of
