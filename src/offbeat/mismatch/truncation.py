"""The test for a side that renormalises over the likeliest tokens, as under top-p, top-k or min-p."""

from collections.abc import Mapping

import numpy as np

from offbeat.mismatch.findings import Z_THRESHOLD, Finding, Side
from offbeat.mismatch.statistics import z_score
from offbeat.mismatch.token_table import TokenTable

# The signed sum of w - 1, as a fraction of its absolute sum, from which an imbalance counts.
_MIN_IMBALANCE = 0.15
_MIN_ONE_SIDED = 0.85
_MAX_LOG_WEIGHT = 3.0
_NEARLY_CERTAIN = -0.005
# A larger penalty all but bans its tokens, which is a truncation of its own.
_MAX_PENALTY = 3.0


def find_truncation(table: TokenTable, z_threshold: float, others: Mapping[str, Finding]) -> Finding | None:
    """A sampler that renormalises over a mass S has w = S <= 1, where otherwise E[w] = 1.

    `others` are the causes that were found in the same tokens.
    """
    temperature, penalty = others.get("temperature"), others.get("penalty")
    is_likely = table.logp_sampler >= np.median(table.logp_sampler)
    for side, logp, other_logp in table.sides():
        deficit = np.expm1(table.log_ratio.clip(None, _MAX_LOG_WEIGHT)) * (-1 if side == "sampler" else 1)
        imbalance = deficit.sum() / max(np.abs(deficit).sum(), 1e-300)
        is_significant = imbalance > _MIN_IMBALANCE and z_score(deficit) > z_threshold

        # Keeping a single token gives a log-probability of exactly 0, even where the other side is unsure.
        singletons = ((logp == 0) & (other_logp < _NEARLY_CERTAIN)).sum()
        nearly_certain = ((logp < 0) & (logp > _NEARLY_CERTAIN)).sum()
        has_singletons = singletons >= max(10, 3 * nearly_certain) and "rounding" not in others

        if temperature is None and penalty is None:
            # A side that is merely sharper or flatter gains on likely tokens what it loses on rare ones.
            holds_for_both = min(z_score(deficit[is_likely]), z_score(deficit[~is_likely])) > 0
            is_nearly_significant = imbalance > _MIN_IMBALANCE and z_score(deficit) > z_threshold - 2
            is_found = holds_for_both and (is_significant or (has_singletons and is_nearly_significant))
            # A few huge weights, as from misaligned tokens, can hide the deficit but not its sign.
            is_found |= all(
                np.sum(deficit[rows] > 0) > max(_MIN_ONE_SIDED * rows.sum(), 50) for rows in (is_likely, ~is_likely)
            )
        else:
            is_found = has_singletons or (
                side == "sampler" and z_score(deficit) > z_threshold and deficit.mean() > _unsampled_mass(others)
            )
        if is_found:
            return _finding(table, side, imbalance, singletons, is_alone=temperature is None and penalty is None)
    return None


def mean_weight_exceeds_one(table: TokenTable) -> bool:
    """Whether E[w] is significantly above 1, which is impossible if the sampler drew from the mu that it reports."""
    excess = np.expm1(table.log_ratio.clip(None, _MAX_LOG_WEIGHT))
    return bool(z_score(excess) > Z_THRESHOLD and excess.sum() > _MIN_IMBALANCE * np.abs(excess).sum())


def _unsampled_mass(others: Mapping[str, Finding]) -> float:
    """How far below 1 other causes can put the mean weight, by making tokens too rare to be drawn in any sample."""
    mass = 0.005
    if temperature := others.get("temperature"):
        if temperature.details.get("is_rescaled"):
            return np.inf
        if temperature.details["sharper"] == "sampler":
            mass += 1.2 * (1 - temperature.details["temperature_ratio"]) ** 2
    if penalty := others.get("penalty"):
        size = penalty.details["size"]
        is_banning = size is None or abs(size) > _MAX_PENALTY
        mass += np.inf if is_banning else 0.05 * (penalty.details["kind"] == "frequency")
    return mass


def _finding(table: TokenTable, side: Side, imbalance: float, singletons: int, *, is_alone: bool) -> Finding:
    log_kept_mass = table.log_ratio * (1 if side == "sampler" else -1)
    kept_mass = np.exp(log_kept_mass.clip(None, _MAX_LOG_WEIGHT))
    mean_kept_mass = float(kept_mass.mean() if kept_mass.mean() < 1 else kept_mass.clip(None, 1).mean())
    evidence = [f"It is the higher side in {(1 + imbalance) / 2:.0%} of the gap."]
    if singletons >= 10:
        evidence.append(f"At {singletons:,} tokens it is certain, with a log-probability of 0, and the other is not.")
        low, median = np.quantile(kept_mass, [0.02, 0.5])
        if is_alone and 1 - low < 3 * (1 - median):
            bound = np.quantile(kept_mass[table.logp(side) == 0], 0.02)
            evidence.append(f"It never keeps much less than {bound:.2f}, as with that top-p.")
    share = table.share_of(log_kept_mass.clip(None, 0)) - table.share_of(log_kept_mass.clip(0, None))
    return Finding(
        cause="truncation",
        summary=f"The {side} renormalises over about {mean_kept_mass:.1%} of the probability: top-p, top-k or min-p.",
        evidence=tuple(evidence),
        remedy="Switch truncation off (top_p 1, top_k 0, min_p 0, and no banned words), or renormalise both sides over "
        "the set that the sampler kept.",
        details={"side": side, "kept": mean_kept_mass},
        share=max(0.0, share) if is_alone else table.share_of(np.full(len(table), np.log(mean_kept_mass))),
    )
