"""What Optuna does for a sweep: suggesting the next settings, and telling which of them mattered.

The study is rebuilt from the sweep's own record of trials each time, so there is no second store to resume.
"""

import contextlib
import json
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from offbeat.seeds import Stream, env_seed
from offbeat.sweeping.trials import Trial
from offbeat.training.method import Range, SearchSpace

_RANDOM_TRIALS = 5
_MAX_ATTEMPTS_AT_NEW_SETTINGS = 20
_MIN_TRIALS_FOR_IMPORTANCE = 5


def suggest(
    space: SearchSpace, trials: Sequence[Trial], defaults: Mapping[str, Any], seed: int
) -> dict[str, Any] | None:
    """Settings that no trial has, by the tree-structured Parzen estimator. None if a small space is used up."""
    tried = [_encoded(space, {**defaults, **trial.settings}) for trial in trials]
    sampler_seed = env_seed(seed, Stream.SWEEP, len(trials))
    with _quiet():
        samplers = (
            optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, multivariate=True, seed=sampler_seed),
            optuna.samplers.RandomSampler(sampler_seed),
        )
        for sampler in samplers:
            study = _study(space, trials, defaults, sampler)
            for _ in range(_MAX_ATTEMPTS_AT_NEW_SETTINGS):
                settings = _decoded(space, study.ask(_distributions(space)).params)
                if _encoded(space, settings) not in tried:
                    return settings
    return None


def importances(space: SearchSpace, trials: Sequence[Trial], defaults: Mapping[str, Any]) -> dict[str, float]:
    """Each setting's share in what set the best trials apart, by PED-ANOVA. Empty with too few trials."""
    with _quiet():
        study = _study(space, trials, defaults, sampler=None)
        if len(study.trials) < _MIN_TRIALS_FOR_IMPORTANCE or len({trial.value for trial in study.trials}) < 2:
            return {}
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.3)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)


def _study(space: SearchSpace, trials: Sequence[Trial], defaults: Mapping[str, Any], sampler: Any) -> optuna.Study:
    """A trial that cannot win counts as worse than all that can, so that the search leaves its region."""
    study, distributions = optuna.create_study(direction="maximize", sampler=sampler), _distributions(space)
    ended = [(trial, trial.outcome.score) for trial in trials if trial.outcome is not None]
    worst = min((score for _, score in ended if score is not None), default=0.0)
    for trial, score in ended:
        params = _encoded(space, {**defaults, **trial.settings})
        value = worst - max(1.0, abs(worst)) if score is None else score
        with contextlib.suppress(ValueError):  # the defaults may lie outside the space
            study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=value))
    return study


def _distributions(space: SearchSpace) -> dict[str, BaseDistribution]:
    def distribution(values: Range | tuple[Any, ...]) -> BaseDistribution:
        if not isinstance(values, Range):
            return CategoricalDistribution(list(map(json.dumps, values)))  # it takes no lists, such as `hidden`
        if isinstance(values.low, int) and isinstance(values.high, int):
            return IntDistribution(values.low, values.high, values.log)
        return FloatDistribution(values.low, values.high, values.log)

    return {name: distribution(values) for name, values in space.items()}


def _encoded(space: SearchSpace, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: settings[name] if isinstance(space[name], Range) else json.dumps(settings[name]) for name in space}


def _decoded(space: SearchSpace, params: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers from a range keep three digits, as a person would write them."""

    def decoded(value: Any, values: Range | tuple[Any, ...]) -> Any:
        if not isinstance(values, Range):
            return json.loads(value)
        unit = 1 if values.log else 10 ** math.floor(math.log10(values.high - values.low) - 2)
        rounded = float(f"{value:.3g}") if values.log else float(f"{round(value / unit) * unit:.12g}")
        return value if isinstance(value, int) else min(max(rounded, values.low), values.high)

    return {name: decoded(params[name], values) for name, values in space.items()}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
