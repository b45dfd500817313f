"""The tests for what a sampler adds to some logits: a penalty on repeats, a logit bias, or a ban on the end token.

If the sampler lowers the logits of a set of tokens by a, the trainer's log-odds exceed its own by about
a * (is_in_set - q), where q is the set's share of the probability of the tokens that were not drawn.
"""

from dataclasses import replace

import numpy as np

from offbeat.mismatch.findings import Finding
from offbeat.mismatch.rollouts import UNKNOWN
from offbeat.mismatch.statistics import (
    bonferroni,
    clustered_t,
    linear_fit,
    ranks,
    residuals,
    robust_std,
    winsorise,
    z_score,
)
from offbeat.mismatch.token_table import TokenTable

_MIN_TOKENS = 50
_MIN_REPEATS = 8
_MIN_CORRELATION = 0.35
_MIN_SECOND_CORRELATION = 0.18
_MIN_AUC = 0.75
_TOKENS_PER_CLUSTER = 16
_MAX_COUNTED_REPEATS = 50
_MIN_OCCURRENCES = 6
# In a loop of text, a bfloat16 logit keeps one rounding error, of up to an eighth.
_MIN_BIAS = 0.2
_MAX_BIASED_IDS = 20
_ENDING_IDS = 3
_REPEAT_KINDS = ("repetition", "presence", "frequency")
_APPLY_TO_BOTH = "or apply it to the trainer's logits too."
_REPEAT_REMEDY = (
    "Switch it off (repetition_penalty 1, presence_penalty 0 and frequency_penalty 0; the model's "
    f"generation_config.json may set one), {_APPLY_TO_BOTH}"
)


def find_penalty(table: TokenTable, z_threshold: float) -> Finding | None:
    """The largest penalty of any kind, with any others in its evidence."""
    table = table if table.token.min() > UNKNOWN else table.select(table.token != UNKNOWN)
    found: list[Finding] = []
    is_truncated = len(table) and np.mean(table.log_ratio < 0) > 0.95
    # Truncation may swamp the likely tokens, and stale weights or a loss of alignment the noisier sequences.
    for tokens in (table.distinct, table.rare, _quieter_sequences(table.distinct)):
        if not found and len(tokens) >= _MIN_TOKENS:
            # Truncation raises the log-odds of an id that is always likely, as a bias would.
            biases = {} if is_truncated and tokens is not table.rare else _logit_biases(tokens, z_threshold)
            unbiased = tokens.select(~np.isin(tokens.token, list(biases)))
            found += filter(None, [_bias_finding(table, biases), _find_repeat_penalty(table, unbiased, z_threshold)])
    if not found:
        return _find_ban_on_repeats(table, z_threshold) or _find_suppressed_token(table, z_threshold)
    largest, *others = sorted(found, key=lambda finding: -finding.share)
    evidence = (*largest.evidence, *(f"Also: {other.summary}" for other in others))
    return replace(largest, evidence=evidence, share=min(1.0, sum(finding.share for finding in found)))


def find_second_penalty(table: TokenTable, z_threshold: float) -> Finding | None:
    """As `find_penalty`, where a temperature has been found, whose gap varies with the context's entropy.

    Ids differ in the contexts that they are drawn in, so this compares each id's repeats with its own first uses.
    """
    tokens = table.distinct.select(table.distinct.token != UNKNOWN)
    tokens = tokens.select(_counts_by_id(tokens.token) > 1)
    if len(tokens) < _MIN_TOKENS:
        return None
    is_seen, is_repeat, counts = penalty_controls(tokens).T
    columns = [winsorise(tokens.log_odds_gap), is_seen, is_repeat, np.minimum(counts, 3)]
    controls = [tokens.mean_log_odds, tokens.mean_logp, np.log(-tokens.mean_logp), np.log1p(tokens.position)]
    gaps, *features = _within_ids(tokens.token, np.column_stack(columns)).T
    within = _within_ids(tokens.token, np.column_stack(controls))
    fits = {kind: linear_fit(x, gaps, within) for kind, x in zip(_REPEAT_KINDS, features, strict=True)}
    kind, fit = max(fits.items(), key=lambda item: item[1].correlation)
    if fit.correlation < _MIN_SECOND_CORRELATION or fit.z < bonferroni(z_threshold, len(fits)):
        return None
    return _repeat_finding(table, kind, fit.slope, fit.correlation)


def penalty_controls(table: TokenTable) -> np.ndarray:
    """(tokens, 3): what a repetition, a presence and a frequency penalty depend on."""
    counts = np.minimum(table.times_sampled, _MAX_COUNTED_REPEATS)
    return np.stack([table.is_seen, counts > 0, counts], axis=1).astype(float)


def _quieter_sequences(tokens: TokenTable) -> TokenTable:
    """The half whose tokens have the smallest gaps at their first use, where no penalty falls."""
    is_new = ~tokens.is_seen
    if not is_new.any():
        return tokens.select(is_new)
    totals, counts = (np.bincount(tokens.sequence, x * is_new) for x in (np.abs(tokens.log_odds_gap), 1.0))
    mean_gaps = np.where(counts > 0, totals / np.maximum(counts, 1), np.inf)[tokens.sequence]
    return tokens.select(mean_gaps <= np.median(mean_gaps))


def _counts_by_id(ids: np.ndarray) -> np.ndarray:
    """For each token, how many have its id."""
    _, indices, counts = np.unique(ids, return_inverse=True, return_counts=True)
    return counts[indices]


def _within_ids(ids: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """(tokens, columns), less each id's means."""
    _, indices, counts = np.unique(ids, return_inverse=True, return_counts=True)
    return columns - np.stack([np.bincount(indices, column) / counts for column in columns.T], axis=1)[indices]


def _find_repeat_penalty(table: TokenTable, tokens: TokenTable, z_threshold: float) -> Finding | None:
    """Regress the gap on whether a token came earlier. Repeats are likely tokens, so control for a temperature."""
    repeats = int(tokens.is_seen.sum())
    if min(repeats, len(tokens) - repeats) < _MIN_REPEATS:
        return None
    gaps, controls = tokens.log_odds_gap, np.stack([tokens.mean_log_odds, tokens.mean_logp], axis=1)
    is_seen, is_repeat, counts = penalty_controls(tokens).T
    fits = [linear_fit(x, y, controls) for x in (is_seen, is_repeat, counts) for y in (gaps, winsorise(gaps))]
    best = max(fits, key=lambda fit: abs(fit.correlation))
    if abs(best.correlation) < _MIN_CORRELATION or abs(best.z) < bonferroni(z_threshold, len(fits)):
        return None

    sign = np.sign(best.slope)
    gaps = sign * (
        gaps - linear_fit(tokens.mean_logp[is_seen == 0], winsorise(gaps[is_seen == 0], 0.05)).slope * tokens.mean_logp
    )
    features = {_MIN_AUC: max((is_seen, is_repeat), key=lambda x: linear_fit(x, gaps).correlation)}
    if (counts >= 3).sum() >= _MIN_TOKENS:  # a frequency penalty is slight at the first repeats
        features[0.82] = (counts >= 3).astype(float)
    if not any(_separates(tokens, gaps, x, auc if sign > 0 else 0.9, z_threshold) for auc, x in features.items()):
        return None

    def level(is_member: np.ndarray) -> float:
        """An upper quantile, where q is near 0."""
        return (
            float(np.quantile(gaps[is_member], 0.9) - np.quantile(gaps[is_seen == 0], 0.9))
            if is_member.sum() > 2
            else np.nan
        )

    in_prompt, once, more = level(is_seen > is_repeat), level(counts == 1), level(counts > 1)
    kind, size = "presence", level(counts > 0)
    if more > 1.6 * once > 0:
        kind, size = "frequency", once
    elif not in_prompt <= 0.5 * size:
        kind = "repetition" if (is_seen > is_repeat).sum() > 2 else "presence or repetition"
        size = level(is_seen > 0)
    size = float(sign * np.fmax(size, abs(best.slope) * (kind != "frequency")))
    return _repeat_finding(table, kind, size, best.correlation)


def _repeat_finding(table: TokenTable, kind: str, size: float, correlation: float) -> Finding:
    on_what = {
        "frequency": "for each time that a token was sampled",
        "repetition": "of the prompt's tokens and its own",
    }
    return Finding(
        cause="penalty",
        summary=f"The sampler has a {kind} penalty: it {'lowers' if size > 0 else 'raises'} the logits "
        f"{on_what.get(kind, 'of tokens that it has sampled')} by about {abs(size):.2g}.",
        evidence=(f"The gap follows whether a token came earlier, with a correlation of {abs(correlation):.2f}.",),
        remedy=_REPEAT_REMEDY,
        details={"kind": kind, "size": size},
        share=table.share_of_effect(size, penalty_controls(table)[:, {"repetition": 0, "frequency": 2}.get(kind, 1)]),
    )


def _separates(tokens: TokenTable, gaps: np.ndarray, is_repeat: np.ndarray, min_auc: float, z_threshold: float) -> bool:
    """Whether repeats have the larger gap nearly everywhere, by the area under the ROC curve.

    Other weights also repeat more or less, but unevenly: in some stretches of text, and among much other noise.
    """
    gap_ranks = ranks(gaps)
    if 0.5 + linear_fit(is_repeat, gap_ranks).slope < min_auc:
        return False
    clusters = (tokens.sequence << 32) + tokens.position // _TOKENS_PER_CLUSTER
    is_huge = np.median(gaps[is_repeat > 0]) - np.median(gaps[is_repeat == 0]) > 1  # so that few repeats are drawn
    return bool(is_huge or clustered_t(_centred(is_repeat) * _centred(gap_ranks), clusters) > z_threshold)


def noise_beside_penalty(tokens: TokenTable, penalty: Finding) -> np.ndarray:
    """The part of each gap in log-odds that the penalty cannot have made, since it has the other sign."""
    kind, size = penalty.details["kind"], penalty.details["size"]
    if size is None:
        return tokens.log_odds_gap.clip(0, None)
    if kind == "logit bias":
        return (-np.sign(size) * tokens.log_odds_gap).clip(0, None) * ~np.isin(
            tokens.token, penalty.details["token_ids"]
        )
    is_repeat = tokens.is_seen if kind == "repetition" else tokens.times_sampled > 0
    signs = np.where(is_repeat, 0 if kind == "frequency" else -1, 1)  # a repeat can gain from a more frequent one
    return (np.sign(size) * signs * tokens.log_odds_gap).clip(0, None)


def _centred(values: np.ndarray) -> np.ndarray:
    return values - values.mean()


def _logit_biases(tokens: TokenTable, z_threshold: float) -> dict[int, float]:
    """By id, what the sampler adds to its logit. Such an id has one gap, far from those of the other ids."""
    ids, firsts, id_indices, counts = np.unique(
        tokens.token, return_index=True, return_inverse=True, return_counts=True
    )
    sequences_by_id = np.bincount(np.unique((id_indices << 32) + tokens.sequence) >> 32)
    is_frequent = (counts >= _MIN_OCCURRENCES) & (sequences_by_id >= min(4, sequences_by_id.max()))
    if not is_frequent.any():
        return {}

    def by_id(gaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ordered, starts = gaps[np.lexsort((gaps, id_indices))], counts.cumsum() - counts
        low, median, high = (ordered[starts + np.rint(q * (counts - 1)).astype(int)] for q in (0.16, 0.5, 0.84))
        return median, (high - low) / 2

    # The controls are fitted within each id, or a biased id would pass for a likely or a repeated one.
    controls = np.column_stack([tokens.mean_logp, penalty_controls(tokens)])
    within = _within_ids(tokens.token, np.column_stack([tokens.log_odds_gap, controls]))
    gaps = tokens.log_odds_gap - residuals(controls, None) @ np.linalg.lstsq(within[:, 1:], within[:, 0], rcond=1e-9)[0]
    medians, spreads = by_id(gaps)
    # One token of each id, since the biased ones may be most of the tokens.
    noise, sizes = max(robust_std(gaps[firsts]), 1e-6), np.abs(medians - np.median(medians))
    # Sound samplers also err on each id in its own way, as by quantising its embedding.
    errors = 1.25 * noise / np.sqrt(counts)
    between_ids = robust_std(medians[is_frequent]) if is_frequent.sum() >= 16 else 1.5 * noise
    variance_by_id = max(0.0, between_ids**2 - np.median(errors[is_frequent]) ** 2)
    is_biased = (
        is_frequent
        & (sizes > 1.3 * noise)
        & (np.minimum(sizes, np.abs(medians)) > _MIN_BIAS)
        & (sizes > bonferroni(z_threshold, is_frequent.sum()) * np.sqrt(variance_by_id + errors**2))
        & (spreads < 0.5 * np.minimum(sizes, np.abs(medians)))
    )
    if (counts * sizes**2)[is_biased].sum() < 0.1 * np.square(residuals(winsorise(gaps, 0.03), None)).sum():
        return {}
    largest = np.flatnonzero(is_biased)[np.argsort(-(counts * sizes**2)[is_biased])][:_MAX_BIASED_IDS]
    return {int(ids[index]): -float(medians[index]) for index in largest}


def _bias_finding(table: TokenTable, biases: dict[int, float]) -> Finding | None:
    if not biases:
        return None
    is_biased = np.isin(table.token, list(biases))
    listed = ", ".join(f"{bias:+.2g} on id {token}" for token, bias in list(biases.items())[:5])
    return Finding(
        cause="penalty",
        summary=f"The sampler has a logit bias of about {listed}{', and more' if len(biases) > 5 else ''}.",
        evidence=(f"The gap in log-odds is nearly constant at those {is_biased.sum():,} tokens, and unlike the rest.",),
        remedy=f"Remove the logit_bias or the logits processor, {_APPLY_TO_BOTH}",
        details={"kind": "logit bias", "size": next(iter(biases.values())), "token_ids": list(biases)},
        share=table.share_of(table.log_ratio[is_biased]),
    )


def _find_ban_on_repeats(table: TokenTable, z_threshold: float) -> Finding | None:
    """Under a large penalty hardly a repeat is drawn. The mass that is missing then grows with the tokens so far."""
    is_late = table.position >= 16
    if is_late.sum() < _MIN_TOKENS or table.is_seen[is_late].mean() > 0.04 or np.mean(table.log_ratio < 0) < 0.75:
        return None
    if linear_fit(np.log1p(table.position), ranks(table.log_ratio)).z > -z_threshold:
        return None
    return Finding(
        cause="penalty",
        summary="The sampler has a repetition penalty so large that it hardly ever repeats a token.",
        evidence=(
            f"Only {table.is_seen.mean():.1%} of the tokens came earlier, and its lead grows with the position.",
        ),
        remedy=_REPEAT_REMEDY,
        details={"kind": "repetition", "size": None},
        share=table.share_of(table.log_ratio[table.is_seen | (table.log_ratio < 0)]),
    )


def _find_suppressed_token(table: TokenTable, z_threshold: float) -> Finding | None:
    """A banned token is never drawn, so it shows only as missing mass, after the few tokens that it would follow."""
    if len(table) < _MIN_TOKENS:
        return None
    is_clear = np.abs(table.log_ratio) > max(0.02, 2.5 * robust_std(table.rare.log_ratio) if len(table.rare) else 0)
    missing_mass = -np.expm1(table.log_ratio.clip(None, 1)) * is_clear
    previous_ids, id_indices = np.unique(table.previous_token, return_inverse=True)
    mass_by_id = np.bincount(id_indices, missing_mass)
    ending_ids = previous_ids[np.argsort(-mass_by_id)[:_ENDING_IDS]]
    follows_ending = np.isin(table.previous_token, ending_ids)
    signs = np.sign(np.unique(missing_mass[follows_ending & is_clear]))
    if z_score(signs) < z_threshold - 0.5 or signs.mean() < 0.7 or ending_ids[0] == UNKNOWN:
        return None
    concentration = min(1.0, missing_mass[follows_ending].sum() / max(missing_mass.sum(), 1e-300))
    if concentration < max(0.7, 3 * follows_ending.mean()):
        return None
    is_low, is_high = missing_mass > 0, missing_mass < 0
    has_deficit_elsewhere = z_score(-np.expm1(table.log_ratio[~follows_ending].clip(None, 1))) > 3
    if has_deficit_elsewhere or table.share_of(table.log_ratio[is_high]) > 0.3 * table.share_of(
        table.log_ratio[is_low]
    ):
        return None
    probability = mass_by_id.max() / (table.previous_token == ending_ids[0]).sum()
    return Finding(
        cause="penalty",
        summary="The sampler suppresses a token, probably the end token, that would follow "
        f"id {ending_ids[0]} with a probability of about {probability:.2g}.",
        evidence=(
            f"At {is_low.sum():,} tokens it has renormalised over less than the whole vocabulary, and "
            f"{concentration:.0%} of the missing probability comes straight after {_ENDING_IDS} ids or fewer.",
        ),
        remedy=f"Switch off min_tokens, suppress_tokens or the logit bias, {_APPLY_TO_BOTH}",
        details={"kind": "suppressed token", "size": None, "token_ids": [int(ending_ids[0])]},
        share=table.share_of(table.log_ratio[is_low]),
    )
