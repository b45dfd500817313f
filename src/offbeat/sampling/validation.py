"""The checks that every environment loop makes of what it is given. Each raises `InvalidEnvValue`."""

import numpy as np

from offbeat.envs.layout import Layout, Leaves
from offbeat.envs.masks import MaskReader, first_row_without_legal_action
from offbeat.envs.stepping import InvalidEnvValue, VecStep
from offbeat.errors import RunError


def check_observations(layout: Layout, obs: Leaves, first_env: int = 0) -> None:
    """`obs` has a row for each environment from `first_env` on."""
    if invalid := layout.first_invalid(obs):
        row, description = invalid
        raise InvalidEnvValue(first_env + row, description)


def transition_rewards(step: VecStep) -> np.ndarray:
    """The step's rewards, checked, with 0 for an environment that only reset."""
    rewards = step.rewards
    if step.idle:
        rewards = rewards.copy()
        rewards[list(step.idle)] = 0
    if not (is_finite := np.isfinite(rewards)).all():
        env = int(is_finite.argmin())
        raise InvalidEnvValue(env, f"reward is {rewards[env]}")
    return rewards


def checked_masks(read_masks: MaskReader | None, action: Layout, obs: Leaves) -> np.ndarray | None:
    """The action masks that go with `obs`, if there are any."""
    masks = None if read_masks is None else read_masks(obs)
    if masks is not None and (env := first_row_without_legal_action(action, masks)) is not None:
        raise InvalidEnvValue(env, "the action mask leaves no legal action")
    return masks


def invalid_value_error(env_name: str, description: str, where: str) -> RunError:
    return RunError(f"{env_name} returned an unusable value: {description}, {where}.")
