"""`offbeat bias`: the exact bias and variance of each correction, by enumerating every sequence of a small policy."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from offbeat import storage
from offbeat.errors import InputError
from offbeat.mismatch.arrays import to_numpy
from offbeat.mismatch.config import BiasConfig
from offbeat.mismatch.weights import MODES, importance_weights
from offbeat.pages.charts import Line, legend_entry, line_chart
from offbeat.pages.markup import document, format_number, grid, section, table, tag
from offbeat.settings import parse_config

MAX_ENUMERATED_TOKENS = 2_000_000
"""The limit on V^T * T, the tokens of all sequences together."""

_RELATIVE_ROUNDING_ERROR = 1e-12
_TABLE_HEADER = ("Correction", "Bias", "Bias / |gradient|", "Variance", "MSE")
_MISMATCH_SCALES = (0.125, 0.25, 0.5, 1, 2, 4)
_SWEPT_THRESHOLDS = (1, 1.25, 1.5, 2, 3, 5, 10)


@dataclass(frozen=True)
class EstimatorStats:
    """The mean, bias and variance of the policy-gradient estimator under one correction."""

    mean: np.ndarray
    """(rows, V): the estimator's expectation under the sampler."""
    bias: float
    """The Euclidean distance from `mean` to the true gradient."""
    variance: float
    """The variance of the mean over a batch, summed over the gradient's entries."""
    mse: float
    """bias^2 + variance."""


@dataclass(frozen=True)
class BiasResult:
    """The result of `bias`: a problem, its true policy gradient, and each correction's error."""

    settings: BiasConfig
    logits_train: np.ndarray
    logits_sampler: np.ndarray
    gradient: np.ndarray
    """(rows, V): the gradient of the trainer's expected reward with respect to its logits."""
    corrections: dict[str, EstimatorStats]
    report: Path | None = None

    @property
    def gradient_norm(self) -> float:
        return float(np.linalg.norm(self.gradient))

    def caption(self) -> str:
        """The problem, in a sentence."""
        config = self.settings
        return (
            f"Exact, over all {config.vocabulary**config.length:,} sequences: vocabulary {config.vocabulary}, length "
            f"{config.length}, logits per {config.policy}, {config.reward.replace('_', '-')} reward, C {config.C:g}, "
            f"batch {config.batch}. The true gradient has norm {format_number(self.gradient_norm)}."
        )

    def table(self) -> tuple[tuple[str, ...], list[list[str]]]:
        """A header, and a row of text for each correction."""
        rows = []
        for mode, error in self.corrections.items():
            bias = self.rounded_bias(mode)
            relative_bias = bias / self.gradient_norm if self.gradient_norm else 0
            rows.append([mode, f"{bias:.3g}", f"{relative_bias:.1%}", f"{error.variance:.2e}", f"{error.mse:.2e}"])
        return _TABLE_HEADER, rows

    def rounded_bias(self, mode: str) -> float:
        """A correction's bias, or 0 if it is only floating-point error."""
        bias = self.corrections[mode].bias
        return bias if bias > _RELATIVE_ROUNDING_ERROR * self.gradient_norm else 0.0


def bias(
    *,
    logits_train: ArrayLike | None = None,
    logits_sampler: ArrayLike | None = None,
    out: str | os.PathLike | None = None,
    **settings: Any,
) -> BiasResult:
    """The true gradient of a small sequence policy, and each correction's exact bias, variance and MSE.

    Args:
        logits_train: the trainer's (rows, V) logits. By default they are standard normal.
        logits_sampler: the sampler's logits. By default, the trainer's plus noise of standard deviation `mismatch`.
        out: an HTML file for the table, and for sweeps over mismatch, length and C.
        settings: any flag of `offbeat bias --help`, with underscores for dashes.
    """
    config = parse_config(BiasConfig, settings)
    _check_size(config)
    path = None if out is None else storage.page_path(out)

    shape = (_count_logit_rows(config), config.vocabulary)
    noise = np.random.default_rng(config.seed).standard_normal((shape[0], 2, shape[1]))
    train = noise[:, 0] if logits_train is None else _parse_logits("logits_train", logits_train, shape)
    if logits_sampler is None:
        sampler = train + config.mismatch * noise[:, 1]
    else:
        sampler = _parse_logits("logits_sampler", logits_sampler, shape)

    result = _enumerate(config, train, sampler)
    if path is not None:
        page = document(
            "Bias and variance of each correction", result.caption(), table(*result.table()), *_sweeps(result)
        )
        storage.write_atomically(path, page)
    return replace(result, report=path)


def _check_size(config: BiasConfig) -> None:
    log10_sequences = config.length * math.log10(config.vocabulary)  # V^T itself could take for ever to compute
    if log10_sequences + math.log10(config.length) > math.log10(MAX_ENUMERATED_TOKENS):
        raise InputError(
            f"A vocabulary of {config.vocabulary} and a length of {config.length} make about 10^{log10_sequences:.0f} "
            f"sequences, too many to enumerate. Keep vocabulary^length * length at or under {MAX_ENUMERATED_TOKENS:,}."
        )


def _count_logit_rows(config: BiasConfig) -> int:
    """The number of positions or of prefixes, each of which has a row of logits."""
    if config.policy == "position":
        return config.length
    return (config.vocabulary**config.length - 1) // (config.vocabulary - 1)


def _parse_logits(name: str, logits: ArrayLike, shape: tuple[int, int]) -> np.ndarray:
    try:
        array = to_numpy(logits).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not a rectangular array of numbers.") from error
    if array.shape != shape:
        raise InputError(f"{name} has shape {array.shape}, but the vocabulary, length and policy given need {shape}.")
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinity. To rule a token out, give it a very low logit, such as -50.")
    return array


def _all_sequences(config: BiasConfig) -> tuple[np.ndarray, np.ndarray]:
    """(V^T, T) arrays: every sequence's tokens, and the row of logits from which each token is drawn.

    Prefixes are ordered by length, then as numbers in base V, so a shorter problem's rows come first.
    """
    vocabulary, length = config.vocabulary, config.length
    sequence_ids = np.arange(vocabulary**length)[:, None]
    tokens = sequence_ids // vocabulary ** np.arange(length)[::-1] % vocabulary
    positions = np.broadcast_to(np.arange(length), tokens.shape)
    if config.policy == "position":
        return tokens, positions
    shorter_prefixes = (vocabulary**positions - 1) // (vocabulary - 1)
    return tokens, shorter_prefixes + sequence_ids // vocabulary ** (length - positions)


def _enumerate(config: BiasConfig, logits_train: np.ndarray, logits_sampler: np.ndarray) -> BiasResult:
    """Compare E_mu[sum_t (R - baseline) * weight_t * score_t] with the true gradient, E_pi[R * sum_t score_t].

    Token 0 is the correct one. A token's score, the gradient of its log-probability, is onehot(token) - pi in its row
    of logits and 0 in the others.
    """
    tokens, rows = _all_sequences(config)
    row_count = _count_logit_rows(config)
    log_pi, log_mu = _log_softmax(logits_train[:row_count]), _log_softmax(logits_sampler[:row_count])
    pi = np.exp(log_pi)
    logp_train, logp_sampler = log_pi[rows, tokens], log_mu[rows, tokens]
    is_correct = tokens == 0
    rewards = is_correct.mean(axis=1) if config.reward == "additive" else is_correct.all(axis=1).astype(np.float64)

    def weighted_score_sum(coefficients: np.ndarray) -> np.ndarray:
        logit_indices = (rows * config.vocabulary + tokens).ravel()
        per_token = np.broadcast_to(coefficients, rows.shape).ravel()
        onehot_sum = np.bincount(logit_indices, per_token, pi.size).reshape(pi.shape)
        return onehot_sum - pi * onehot_sum.sum(axis=1, keepdims=True)

    gradient = weighted_score_sum((np.exp(logp_train.sum(axis=1)) * rewards)[:, None])
    sampler_probability = np.exp(logp_sampler.sum(axis=1, keepdims=True))
    # A sequence visits each row at most once, so its tokens' scores are orthogonal and their squared norms add.
    squared_score_norms = 1 - 2 * pi[rows, tokens] + (pi**2).sum(axis=1)[rows]

    rejection: dict[str, Any] = {}
    if config.geometric_bound is not None:
        rejection["geometric_bounds"] = (1 / config.geometric_bound, config.geometric_bound)
    if config.off_policy_threshold is not None:
        rejection |= {"off_policy_threshold": config.off_policy_threshold, "advantages": rewards - config.baseline}

    errors = {}
    for mode in MODES:
        weights = importance_weights(logp_train, logp_sampler, mode, config.C, **rejection)
        coefficients = (rewards[:, None] - config.baseline) * weights
        mean = weighted_score_sum(sampler_probability * coefficients)
        second_moment = (sampler_probability * coefficients**2 * squared_score_norms).sum()
        variance = max(0.0, float(second_moment - (mean**2).sum())) / config.batch
        bias = float(np.linalg.norm(mean - gradient))
        errors[mode] = EstimatorStats(mean, bias, variance, mse=bias**2 + variance)
    return BiasResult(config, logits_train, logits_sampler, gradient, errors)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def _sweeps(result: BiasResult) -> Iterator[Markup]:
    """The page's sections, each of which varies one setting of the problem."""
    config, train, sampler = result.settings, result.logits_train, result.logits_sampler
    noise = sampler - train
    yield _sweep_section(
        "By mismatch",
        "standard deviation of the logit noise",
        {scale * float(noise.std()): _enumerate(config, train, train + scale * noise) for scale in _MISMATCH_SCALES},
    )
    lengths = range(1, config.length + 1)
    yield _sweep_section(
        "By length",
        "tokens",
        {length: _enumerate(replace(config, length=length), train, sampler) for length in lengths},
    )
    yield _sweep_section("By C", "C", {C: _enumerate(replace(config, C=C), train, sampler) for C in _SWEPT_THRESHOLDS})


def _sweep_section(title: str, x_label: str, results_by_x: Mapping[Any, BiasResult]) -> Markup:
    """Charts of every correction's bias, variance and MSE, relative to the true gradient's norm."""
    results = list(results_by_x.values())
    norms = np.array([max(result.gradient_norm, 1e-150) for result in results])
    biases = np.array([[result.rounded_bias(mode) for result in results] for mode in MODES])
    variances = np.array([[result.corrections[mode].variance for result in results] for mode in MODES])
    mses = np.array([[result.corrections[mode].mse for result in results] for mode in MODES])

    def lines(values: np.ndarray) -> list[Line]:
        return [Line(mode, list(results_by_x), y) for mode, y in zip(MODES, values, strict=True)]

    # A log axis would hide a bias of 0, and would squeeze a narrow range into one line.
    charts = [line_chart("Bias", "Over |gradient|.", lines(biases / norms), x_label)]
    for name, values in (("Variance", variances / norms**2), ("Mean squared error", mses / norms**2)):
        has_wide_range = bool(values.max() > 30 * values[values > 0].min(initial=np.inf))
        charts.append(line_chart(name, "Over |gradient|².", lines(values), x_label, log_y=has_wide_range))

    legend = tag("div", *(legend_entry(mode, colour) for colour, mode in enumerate(MODES)))
    return section(title, legend, grid(charts))
