"""What an explorer is paid, how much it collects, and which spaces the ensemble over states can read."""

from typing import Any, TypeVar

from offbeat.envs.layout import Layout, is_image

Values = TypeVar("Values", bound=Any)

MAX_STATE_WIDTH = 1024
STATE_LIMITS = f"no images, and at most {MAX_STATE_WIDTH:,} numbers and discrete options"
BONUS_COEF = 30.0
"""The bonus for a disagreement of 1, in units of the task's largest reward."""
# Novelty fades once a state is visited, so an explorer looks less far ahead than the task policy does.
EXPLORER_GAMMA = 0.97
_MIN_EXPLORER_SHARE, _MAX_EXPLORER_SHARE = 0.1, 0.8
_MIN_DISCOUNT_RATE = 1e-3
# With more discrete options than this, or none, the ensemble tells only states apart.
_MAX_OPTIONS = 32


def suits_state_ensemble(obs: Layout) -> bool:
    return obs.width <= MAX_STATE_WIDTH and not any(map(is_image, obs.leaves))


def disagreement_columns(action: Layout) -> int:
    """The width of `StateEnsemble.disagreement`."""
    return action.options if 0 < action.options <= _MAX_OPTIONS else 1


def explorer_share(share_done: float) -> float:
    """How much of the collecting the explorer does beside the task policy, once this share of the run is done."""
    return min(max(1 - share_done, _MIN_EXPLORER_SHARE), _MAX_EXPLORER_SHARE)


def optimistic_bonus(disagreement: Values, gamma: float) -> Values:
    """The bonus for an action, in units of the task's largest reward. The discount must be gamma (1 - disagreement).

    As in R-max (Brafman and Tennenholtz, 2002), an unknown outcome is taken to be a good one: with the probability
    `disagreement`, the action leads to a state that pays as much for ever. Otherwise an explorer would shun an untried
    action that might end its episode, and circle among the half-known ones.
    """
    return BONUS_COEF * disagreement * (1 + disagreement * (gamma / max(1 - gamma, _MIN_DISCOUNT_RATE)))
