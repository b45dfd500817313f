"""The checks that estimators share. A problem is a sentence on why the data cannot support a figure."""

import numpy as np

from offbeat.data.demos.logs import MIN_EPISODES
from offbeat.estimation.behaviour import is_near_logged_return
from offbeat.estimation.episodes import Episodes
from offbeat.estimation.fitting import Fit
from offbeat.estimation.targets import Target
from offbeat.pages.markup import format_number, format_percent

MAX_SHARE_OUTSIDE = 0.2
MAX_CHANCE_OF_UNLOGGED_ACTION = 0.02
_MAX_SURVIVAL_WITHOUT_LIMIT = 0.05


def unseen_margin(spread: float, effective_episodes: float) -> float:
    """Allows for a return `spread` away from the others that so few episodes may have missed, as with rare clicks."""
    return 3 * spread / max(effective_episodes, 1.0)


def ratio_problem(ratio_error: float) -> str | None:
    if ratio_error < 0:
        return (
            f"The importance ratios average {1 + ratio_error:.3g} rather than 1: the policy takes actions that the "
            "logger never does, or the logged probabilities are wrong."
        )
    if ratio_error > 0:
        return (
            f"The importance ratios average {1 + ratio_error:.3g} rather than 1, so the logged probabilities are wrong."
        )
    return None


def impossible_action_problem(episodes: Episodes, target: Target) -> str | None:
    if episodes.option_probabilities is None:
        return None
    options = target.actions[episodes.state].astype(np.int64) + episodes.action_layout.choice_offsets[:-1]
    is_impossible = (np.take_along_axis(episodes.option_probabilities[:, None], options, axis=2) == 0).any(axis=2)
    chance = (is_impossible * target.probabilities[episodes.state]).sum() / len(episodes.lengths)
    return (
        "The policy takes actions to which the logger gave the probability 0."
        if chance > MAX_CHANCE_OF_UNLOGGED_ACTION
        else None
    )


def support_problem(fit: Fit) -> str | None:
    if fit.is_tabular and fit.share_outside > MAX_CHANCE_OF_UNLOGGED_ACTION:
        share = format_percent(min(1.0, fit.share_outside))
        return f"In {share} of its episodes, the policy would take an action that was never logged in that state."
    if fit.is_tabular and fit.effective_episodes < MIN_EPISODES:
        return "The policy's actions were logged only a few times."
    if fit.share_outside > MAX_SHARE_OUTSIDE:
        share = format_percent(fit.share_outside)
        return f"In {share} of the logged states, the policy acts as the logger hardly ever does."
    return None


def unending_problem(episodes: Episodes, survival: float) -> str | None:
    """`survival` is the discounted share of the policy's episodes that last as far as a value looks ahead."""
    if episodes.horizon is None and survival > _MAX_SURVIVAL_WITHOUT_LIMIT:
        return "The policy's episodes may never end, and the logs show no time limit. Give --max-episode-steps."
    return None


def logger_check_problem(method: str, estimate: float, returns: np.ndarray) -> str | None:
    """A method that misses the one value that is known cannot be trusted with another."""
    if is_near_logged_return(estimate, returns):
        return None
    return f"{method} gives the logger {format_number(estimate)}, whose return was {format_number(returns.mean())}."
