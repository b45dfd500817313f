"""From the fits to an `Estimate`: each estimator's interval, whether the data supports it, and which one leads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from offbeat.data.demos.logs import MIN_EPISODES
from offbeat.estimation import support
from offbeat.estimation.episodes import Episodes
from offbeat.estimation.fitting import Fit, fit_targets
from offbeat.estimation.importance import WeightedEstimates, weighted_estimates
from offbeat.estimation.results import Estimate, EstimatorResult, Interval
from offbeat.estimation.targets import Target
from offbeat.intervals import critical95, interval95
from offbeat.pages.markup import format_count, format_number, format_percent
from offbeat.seeds import Stream, generator

MIN_EFFECTIVE_EPISODES = 30
"""With fewer, importance sampling's intervals hold the truth far less often than they claim."""
MAX_SHARE_OUTSIDE = 0.2
MAX_CHANCE_OF_UNLOGGED_ACTION = 0.02
_MAX_SURVIVAL_WITHOUT_LIMIT = 0.05
_MAX_LOGGER_ERROR = 0.5
"""In standard deviations of the logged returns."""


def estimate_targets(episodes: Episodes, targets: Sequence[Target], gamma: float, seed: int) -> list[Estimate]:
    """Estimate each target on the held-out episodes, of which at least one must be whole."""
    fits = fit_targets(episodes, targets, gamma, seed)
    return [_estimate(episodes, target, fit, gamma, seed) for target, fit in zip(targets, fits, strict=True)]


def _estimate(episodes: Episodes, target: Target, fit: Fit, gamma: float, seed: int) -> Estimate:
    returns = episodes.returns(gamma)[episodes.is_held_out & episodes.is_whole]
    diagnostics: dict[str, Any] = {"tabular": fit.is_tabular, "share_outside": fit.share_outside}
    estimators = _weighted_results(episodes, target, fit, gamma, seed, diagnostics)
    if fit.folds:
        estimators = {"fqe": _fqe_result(episodes, target, fit, returns, diagnostics)} | estimators

    # Estimated probabilities compound their errors over an episode.
    prefers_weights = diagnostics.get("probabilities") == "logged" or episodes.horizon == 1
    order = [name for name in (("wdr", "fqe") if prefers_weights else ("fqe",)) if name in estimators]
    leader = next((name for name in order if estimators[name].problem is None), None)
    reason = " ".join(dict.fromkeys(str(estimators[name].problem) for name in order)) if leader is None else None
    if len(returns) < MIN_EPISODES:
        leader, reason = (
            None,
            f"{format_count(len(returns), 'whole episode')} cannot show how returns vary. It takes {MIN_EPISODES}.",
        )
    headline = None if leader is None else estimators[leader]
    return Estimate(
        value=None if headline is None else headline.value,
        ci95=None if headline is None else headline.ci95,
        estimator=leader,
        logged_value=float(returns.mean()),
        logged_ci95=interval95(returns),
        difference=None if headline is None else headline.value - float(returns.mean()),
        difference_ci95=None if headline is None else headline.difference_ci95,
        reason=reason,
        gamma=gamma,
        horizon=episodes.horizon,
        episodes=len(returns),
        estimators=estimators,
        diagnostics=diagnostics,
        caveats=_caveats(leader, fit, diagnostics),
    )


def _caveats(leader: str | None, fit: Fit, diagnostics: dict[str, Any]) -> list[str]:
    caveats = []
    if leader == "fqe" and not fit.is_tabular:
        caveats.append("It rests on a fitted model of the values, whose bias no interval covers.")
    if leader == "wdr" and diagnostics["effective_sample_size"] < 100:
        caveats.append(f"It rests on the equivalent of {diagnostics['effective_sample_size']:.0f} episodes.")
    if leader == "wdr" and diagnostics["probabilities"] == "estimated":
        caveats.append("The logger's probabilities are not in the data, and were estimated.")
    if leader is not None and not (leader == "wdr" and diagnostics["probabilities"] == "logged"):
        caveats.append("It assumes that the logger saw nothing but the observation.")
    return caveats


# Importance sampling


def _weighted_results(
    episodes: Episodes, target: Target, fit: Fit, gamma: float, seed: int, diagnostics: dict[str, Any]
) -> dict[str, EstimatorResult]:
    """Also adds to `diagnostics`. There are none without the probabilities of both policies."""
    is_used = episodes.is_held_out & episodes.is_whole & ~episodes.has_gaps
    is_logged = episodes.logp_sampler is not None
    can_estimate = fit.folds and not episodes.action_layout.n_continuous
    if (
        target.logp is None
        or not (is_logged or can_estimate)
        or 2 * is_used.sum() < (episodes.is_held_out & episodes.is_whole).sum()
    ):
        return {}
    rows, lengths = is_used[episodes.episode], episodes.lengths[is_used]
    logp_target, logp_sampler = (
        target.logp[rows],
        (fit.estimated_logp if episodes.logp_sampler is None else episodes.logp_sampler)[rows],
    )
    rng, values = generator(seed, Stream.ESTIMATION), (fit.values[0, rows], fit.values[1, rows])
    weighted = weighted_estimates(logp_target, logp_sampler, episodes.rewards[rows], lengths, gamma, rng, values)
    ratio_error = support.ratio_error(logp_target, logp_sampler, lengths.mean()) if is_logged else 0.0
    diagnostics |= {
        "probabilities": "logged" if is_logged else "estimated",
        "effective_sample_size": weighted.effective_episodes,
        "largest_weight": weighted.largest_weight,
        "mean_ratio": weighted.mean_ratio,
        "one_step_ratio_error": ratio_error,
    }

    problem = (
        _ratio_problem(ratio_error)
        or _impossible_action_problem(episodes, target)
        or (None if is_logged else _support_problem(fit))
    )
    if problem is None and weighted.effective_episodes < MIN_EFFECTIVE_EPISODES:
        problem = (
            f"The importance weights leave the equivalent of {format_number(round(weighted.effective_episodes, 1))} "
            f"episodes, and it takes {MIN_EFFECTIVE_EPISODES}."
        )
    spread = float(np.ptp(episodes.returns(gamma)[is_used]))
    return {name: _bootstrap_result(weighted, name, spread, problem) for name in ("wdr", "wpdis", "dr", "pdis")}


def _bootstrap_result(weighted: WeightedEstimates, name: str, spread: float, problem: str | None) -> EstimatorResult:
    samples, effective = weighted.samples[name], max(2.0, weighted.effective_episodes)

    def interval(values: np.ndarray) -> Interval:
        """The percentiles, widened as Student's t and Wilson's interval widen a normal one for a small sample."""
        reaches = (
            np.abs(np.quantile(values[1:], [0.025, 0.975]) - values[0]) * critical95(effective - 1) / critical95(np.inf)
        )
        below, above = np.hypot(reaches, _unseen_margin(spread, effective))
        return float(values[0] - below), float(values[0] + above)

    return EstimatorResult(
        float(samples[0]), interval(samples), interval(samples - weighted.samples["logged"]), problem
    )


def _unseen_margin(spread: float, effective_episodes: float) -> float:
    """Allows for a return `spread` away from the others that so few episodes may have missed, as with rare clicks."""
    return 3 * spread / max(effective_episodes, 1.0)


def _ratio_problem(ratio_error: float) -> str | None:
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


def _impossible_action_problem(episodes: Episodes, target: Target) -> str | None:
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


# Fitted Q evaluation


def _fqe_result(
    episodes: Episodes, target: Target, fit: Fit, returns: np.ndarray, diagnostics: dict[str, Any]
) -> EstimatorResult:
    """Also adds to `diagnostics`."""
    folds, logged = fit.folds, float(returns.mean())
    values, fold_logged = np.array([(fold.fitted.forecast.value, fold.logged) for fold in folds]).T
    value, logger_error = float(values.mean()), float(np.mean([fold.logger_value - fold.logged for fold in folds]))
    diagnostics |= {
        "fqe_of_logger": logged + logger_error,
        "fqe_is_stable": all(fold.fitted.is_stable for fold in folds),
    }
    degrees_of_freedom = sum(len(fold.logged_jackknife) - 1 for fold in folds)
    allowance = abs(logger_error) + (fit.share_outside * np.ptp(returns) if fit.is_tabular else 0.0)
    unseen = _unseen_margin(float(np.ptp(returns)), min(len(returns), fit.effective_episodes))

    def interval(centre: float, by_fold: np.ndarray, jackknives: list[np.ndarray]) -> Interval | None:
        if not degrees_of_freedom:
            return None
        variance = sum((len(samples) - 1) * samples.var() for samples in jackknives) / len(folds) ** 2
        # Each fold has its own network, so their disagreement shows an error that resampling cannot.
        variance = max(variance, by_fold.var(ddof=1) / len(folds)) if len(folds) > 1 else variance
        margin = float(np.hypot(critical95(degrees_of_freedom) * np.sqrt(variance), unseen) + allowance)
        return (centre - margin, centre + margin) if np.isfinite(margin) else None

    return EstimatorResult(
        value,
        interval(value, values, [fold.fitted.jackknife for fold in folds]),
        interval(
            value - logged, values - fold_logged, [fold.fitted.jackknife - fold.logged_jackknife for fold in folds]
        ),
        _fqe_problem(episodes, target, fit, returns, diagnostics),
    )


def _fqe_problem(
    episodes: Episodes, target: Target, fit: Fit, returns: np.ndarray, diagnostics: dict[str, Any]
) -> str | None:
    if problem := _support_problem(fit) or _impossible_action_problem(episodes, target):
        return problem
    if diagnostics.get("one_step_ratio_error", 0) < -MAX_SHARE_OUTSIDE:
        return _ratio_problem(diagnostics["one_step_ratio_error"])
    if target.has_memory and episodes.horizon != 1:
        return "The policy has a memory, which fitted Q evaluation cannot follow into episodes that were not logged."
    if not diagnostics["fqe_is_stable"]:
        return "Fitted Q evaluation diverged: its values are beyond any possible return."
    survival = [fold.fitted.forecast.survival for fold in fit.folds]
    if episodes.horizon is None and any(
        len(own) == episodes.max_steps and own[-1] > _MAX_SURVIVAL_WITHOUT_LIMIT for own in survival
    ):
        return "The policy's episodes may never end, and the logs show no time limit. Give --max-episode-steps."
    if abs(diagnostics["fqe_of_logger"] - returns.mean()) > _MAX_LOGGER_ERROR * returns.std() + 0.02 * abs(
        returns.mean()
    ):
        return (
            f"Fitted Q evaluation fails its check. It gives the logger {format_number(diagnostics['fqe_of_logger'])}, "
            f"whose return was {format_number(returns.mean())}."
        )
    return None


def _support_problem(fit: Fit) -> str | None:
    if fit.is_tabular and fit.share_outside > MAX_CHANCE_OF_UNLOGGED_ACTION:
        share = format_percent(min(1.0, fit.share_outside))
        return f"In {share} of its episodes, the policy would take an action that was never logged in that state."
    if fit.is_tabular and fit.effective_episodes < MIN_EPISODES:
        return "The policy's actions were logged only a few times."
    if fit.share_outside > MAX_SHARE_OUTSIDE:
        share = format_percent(fit.share_outside)
        return f"In {share} of the logged states, the policy acts as the logger hardly ever does."
    return None
