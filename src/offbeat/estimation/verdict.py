"""From the fits to an `Estimate`: which estimator leads, and what its figure rests on."""

from collections.abc import Sequence
from typing import Any

from offbeat.data.demos.logs import MIN_EPISODES
from offbeat.estimation.episodes import Episodes
from offbeat.estimation.estimators import fqe_result, model_result, weighted_results
from offbeat.estimation.fitting import Fit, fit_targets
from offbeat.estimation.results import Estimate
from offbeat.estimation.targets import Target
from offbeat.intervals import interval95
from offbeat.pages.markup import format_count


def estimate_targets(episodes: Episodes, targets: Sequence[Target], gamma: float, seed: int) -> list[Estimate]:
    """Estimate each target on the held-out episodes, of which at least one must be whole."""
    fits = fit_targets(episodes, targets, gamma, seed)
    return [_estimate(episodes, target, fit, gamma, seed) for target, fit in zip(targets, fits, strict=True)]


def _estimate(episodes: Episodes, target: Target, fit: Fit, gamma: float, seed: int) -> Estimate:
    returns = episodes.returns(gamma)[episodes.is_held_out & episodes.is_whole]
    diagnostics: dict[str, Any] = {"tabular": fit.is_tabular, "share_outside": fit.share_outside}
    estimators = weighted_results(episodes, target, fit, gamma, seed, diagnostics)
    if fit.folds:
        estimators = {"fqe": fqe_result(episodes, target, fit, returns, diagnostics)} | estimators
    if fit.rollouts is not None:
        estimators = {"model": model_result(episodes, target, fit, gamma, diagnostics)} | estimators

    # Estimated probabilities compound their errors over an episode. And where a model of the dynamics shows a problem,
    # fitted Q evaluation has it too, but cannot see it.
    order = ["wdr"] if diagnostics.get("probabilities") == "logged" or episodes.horizon == 1 else []
    order = [name for name in (*order, "model" if "model" in estimators else "fqe") if name in estimators]
    leader = next((name for name in order if estimators[name].problem is None), None)
    reason = " ".join(dict.fromkeys(str(estimators[name].problem) for name in order)) if leader is None else None
    if len(returns) < MIN_EPISODES:
        leader, reason = (
            None,
            f"{format_count(len(returns), 'whole episode')} cannot show how returns vary. It takes {MIN_EPISODES}.",
        )
    if leader == "model":
        returns = episodes.returns(gamma)[episodes.is_whole]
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
    if leader in ("model", "fqe") and not fit.is_tabular:
        caveats.append("It rests on a fitted network, whose bias the interval can only guess at.")
    if leader == "wdr" and diagnostics["effective_sample_size"] < 100:
        caveats.append(f"It rests on the equivalent of {diagnostics['effective_sample_size']:.0f} episodes.")
    if leader == "wdr" and diagnostics["probabilities"] == "estimated":
        caveats.append("The logger's probabilities are not in the data, and were estimated.")
    if leader is not None and not (leader == "wdr" and diagnostics["probabilities"] == "logged"):
        caveats.append("It assumes that the logger saw nothing but the observation.")
    return caveats
