"""Each estimator's value, its intervals, and any reason not to trust it."""

from typing import Any

import numpy as np

from offbeat.estimation import checks, support
from offbeat.estimation.episodes import Episodes
from offbeat.estimation.fitting import Fit
from offbeat.estimation.importance import WeightedEstimates, weighted_estimates
from offbeat.estimation.results import EstimatorResult, Interval
from offbeat.estimation.targets import Target
from offbeat.intervals import critical95
from offbeat.pages.markup import format_number, format_percent
from offbeat.seeds import Stream, generator

MIN_EFFECTIVE_EPISODES = 30
"""With fewer, importance sampling's intervals hold the truth far less often than they claim."""
_BIAS_PER_DIFFERENCE = 0.75
"""Over many steps, the errors of a network's fitted Q evaluation grow with the difference that it finds."""
_MODEL_BIAS_PER_DIFFERENCE, _BIAS_PER_NOVEL_SHARE = 0.1, 5.0


def weighted_results(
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
        checks.ratio_problem(ratio_error)
        or checks.impossible_action_problem(episodes, target)
        or (None if is_logged else checks.support_problem(fit))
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
        below, above = np.hypot(reaches, checks.unseen_margin(spread, effective))
        return float(values[0] - below), float(values[0] + above)

    return EstimatorResult(
        float(samples[0]), interval(samples), interval(samples - weighted.samples["logged"]), problem
    )


def fqe_result(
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
    if not fit.is_tabular and episodes.horizon != 1:
        allowance += _BIAS_PER_DIFFERENCE * abs(value - logged)
    unseen = checks.unseen_margin(float(np.ptp(returns)), min(len(returns), fit.effective_episodes))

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
    if problem := checks.support_problem(fit) or checks.impossible_action_problem(episodes, target):
        return problem
    if diagnostics.get("one_step_ratio_error", 0) < -checks.MAX_SHARE_OUTSIDE:
        return checks.ratio_problem(diagnostics["one_step_ratio_error"])
    if target.has_memory and episodes.horizon != 1:
        return "The policy has a memory, which fitted Q evaluation cannot follow into episodes that were not logged."
    if not diagnostics["fqe_is_stable"]:
        return "Fitted Q evaluation diverged: its values are beyond any possible return."
    survivals = [fold.fitted.forecast.survival for fold in fit.folds]
    survival = max(own[-1] if len(own) == episodes.max_steps else 0.0 for own in survivals)
    return checks.unending_problem(episodes, survival) or checks.logger_check_problem(
        "Fitted Q evaluation", diagnostics["fqe_of_logger"], returns
    )


def model_result(
    episodes: Episodes, target: Target, fit: Fit, gamma: float, diagnostics: dict[str, Any]
) -> EstimatorResult:
    """Also adds to `diagnostics`."""
    assert fit.rollouts is not None and fit.logger_rollouts is not None
    rollouts, all_returns = fit.rollouts, episodes.returns(gamma)
    returns, value, logger_value = (
        all_returns[episodes.is_whole],
        float(rollouts.returns.mean()),
        float(fit.logger_rollouts.returns.mean()),
    )
    diagnostics |= {"share_novel": rollouts.share_novel, "model_of_logger": logger_value}
    # What chance cannot explain of the error on the logger is bias, and there is more where a policy leaves the data.
    logger_noise = np.sqrt(returns.var() / len(returns) + fit.logger_rollouts.returns.var() / rollouts.returns.size)
    allowance = max(0.0, abs(logger_value - returns.mean()) - logger_noise)
    difference = abs(value - returns.mean())
    allowance += _MODEL_BIAS_PER_DIFFERENCE * difference
    allowance += min(1.0, _BIAS_PER_NOVEL_SHARE * rollouts.share_novel) * max(returns.std(), difference)

    def interval(centre: float, samples: np.ndarray) -> Interval:
        between_models = critical95(len(samples) - 1) * samples.mean(axis=1).std(ddof=1)
        between_starts = critical95(len(returns) - 1) * samples.std() / np.sqrt(len(returns))
        margin = float(np.hypot(between_models, between_starts) + allowance)
        return centre - margin, centre + margin

    problem = checks.support_problem(fit) or checks.impossible_action_problem(episodes, target)
    if diagnostics.get("one_step_ratio_error", 0) < -checks.MAX_SHARE_OUTSIDE:
        problem = checks.ratio_problem(diagnostics["one_step_ratio_error"])
    if rollouts.share_novel > checks.MAX_SHARE_OUTSIDE:
        share = format_percent(rollouts.share_novel)
        problem = problem or f"In a model of the dynamics, {share} of the policy's steps are far from every logged one."
    problem = (
        problem
        or checks.unending_problem(episodes, rollouts.survival)
        or checks.logger_check_problem("A model of the dynamics", logger_value, returns)
    )
    differences = rollouts.returns - all_returns[rollouts.first_episodes]
    return EstimatorResult(
        value, interval(value, rollouts.returns), interval(value - returns.mean(), differences), problem
    )
