"""The test for two sides that score at different temperatures."""

import math
from collections.abc import Mapping

import numpy as np

from offbeat.mismatch.findings import Finding
from offbeat.mismatch.penalties import penalty_controls
from offbeat.mismatch.statistics import Fit, linear_fit, ranks, residuals, winsorise, z_score
from offbeat.mismatch.token_table import TokenTable

_MIN_TOKENS = 30
_MIN_CORRELATION = 0.6
_MIN_SECOND_CORRELATION = 0.25
_MIN_SECOND_SLOPE = 0.03


def find_temperature(table: TokenTable, z_threshold: float) -> Finding | None:
    """A temperature scales the logits, so the difference in log-odds is proportional to them.

    The sharper side is higher on likely tokens and lower on rare ones. Noise in the logits has no such trend against
    the mean of the two sides, and truncation moves every token the same way.
    """
    tokens, rare = table.distinct, table.rare
    if len(tokens) < _MIN_TOKENS:
        return None
    low, median, high = np.quantile(np.log(tokens.logp_train / tokens.logp_sampler), [0.1, 0.5, 0.9])
    if high - low < min(0.5 * abs(median), 0.3):
        return _rescaled_finding(math.exp(median))

    fit = linear_fit(tokens.mean_log_odds, tokens.log_odds_gap, penalty_controls(tokens))
    # Truncation also makes a trend, from likely tokens alone. A temperature's continues among the rarer half.
    rarer = tokens.select(tokens.mean_logp < np.median(tokens.mean_logp))
    rarer_fit = linear_fit(rarer.mean_logp, rarer.log_ratio, penalty_controls(rarer))
    holds_for_rarer = rarer_fit.slope * fit.slope > 0.3 * fit.slope**2 and abs(rarer_fit.z) > 3
    is_found = _is_strong(fit, z_threshold) and holds_for_rarer

    if len(rare) >= _MIN_TOKENS and (not is_found or (table.logp_sampler == 0).mean() > 0.02):
        rare_fit = linear_fit(rare.mean_logp, rare.log_ratio, penalty_controls(rare))
        if _is_strong(rare_fit, z_threshold) and _is_no_truncation(tokens, rare, rare_fit):
            fit, is_found = rare_fit, True
    return _temperature_finding(table, fit) if is_found else None


def find_second_temperature(table: TokenTable, z_threshold: float, others: Mapping[str, Finding]) -> Finding | None:
    """As `find_temperature`, where truncation or a penalty has been found, whose own gaps weaken the correlation."""
    biased_ids = others["penalty"].details.get("token_ids", []) if "penalty" in others else []
    tokens = table.distinct.select(~np.isin(table.distinct.token, biased_ids))
    rare = tokens.select(tokens.mean_logp < -1)
    if len(rare) < _MIN_TOKENS:
        return None
    fit = linear_fit(ranks(rare.mean_logp), ranks(rare.log_ratio), np.minimum(penalty_controls(rare), 3))
    slope = linear_fit(rare.mean_logp, winsorise(rare.log_ratio, 0.03), penalty_controls(rare)).slope
    fit = fit._replace(slope=slope if slope * fit.slope > 0 else 0.0)
    is_clear = abs(fit.correlation) > _MIN_SECOND_CORRELATION and abs(fit.z) > z_threshold
    if not (is_clear and _MIN_SECOND_SLOPE < abs(fit.slope) < 2):
        return None
    if "truncation" in others and not _is_no_truncation(tokens, rare, fit):
        return None
    return _temperature_finding(table, fit)


def _is_strong(fit: Fit, z_threshold: float) -> bool:
    return abs(fit.correlation) > _MIN_CORRELATION and abs(fit.z) > z_threshold and abs(fit.slope) < 2


def _is_no_truncation(tokens: TokenTable, rare: TokenTable, rare_fit: Fit) -> bool:
    """Top-k cuts most where the model is unsure, which makes the side that truncates look flatter.

    But that side is never the lower, whereas a flatter one is on the likely tokens.
    """
    is_flatter_side_higher = rare_fit.slope * rare.log_ratio.mean() < 0
    if not is_flatter_side_higher:
        return True
    likely = tokens.log_ratio[(tokens.mean_logp > -1.5) & (tokens.mean_logp < -0.2)]
    return z_score(likely * np.sign(rare_fit.slope)) > 3


def _temperature_finding(table: TokenTable, fit: Fit) -> Finding:
    share, mean_weight = (
        table.share_of_effect(fit.slope, residuals(table.mean_logp, penalty_controls(table))),
        np.exp(table.log_ratio).mean(),
    )
    sharper, flatter = ("sampler", "trainer") if fit.slope < 0 else ("trainer", "sampler")
    ratio = (2 - abs(fit.slope)) / (2 + abs(fit.slope))
    return Finding(
        cause="temperature",
        summary=f"The {sharper} is sharper: it scores at about {ratio:.2f} times the {flatter}'s temperature.",
        evidence=(
            "It gains on likely tokens and loses on rare ones: the gap follows the log-odds with a correlation of "
            f"{abs(fit.correlation):.2f}. The mean raw weight is {mean_weight:.3f}.",
        ),
        remedy="Apply the sampling temperature to the logits on both sides. Either the trainer leaves it out, or the "
        "sampler reports values from before it (in vLLM, use --logprobs-mode processed_logprobs).",
        details={"sharper": sharper, "temperature_ratio": ratio},
        share=share,
    )


def _rescaled_finding(train_over_sampler: float) -> Finding:
    sharper, flatter = ("sampler", "trainer") if train_over_sampler < 1 else ("trainer", "sampler")
    ratio = min(train_over_sampler, 1 / train_over_sampler)
    return Finding(
        cause="temperature",
        summary=f"The {sharper}'s log-probabilities are the {flatter}'s divided by {ratio:.2f}.",
        evidence=("Their ratio is the same at likely and rare tokens, which no change of distribution can do.",),
        remedy="Divide the logits by the temperature, before the softmax, and use natural logs on both sides.",
        details={"sharper": sharper, "temperature_ratio": ratio, "is_rescaled": True},
        share=1.0,
    )
