"""The test for a side that takes its log-softmax in half precision."""

import numpy as np

from offbeat.mismatch.findings import Finding
from offbeat.mismatch.token_table import TokenTable

_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11}
_TOLERANCE = 1.5e-6  # a file may hold six decimals
_FINEST_GRID = 2.0**-8
_MIN_VALUES = 12


def find_rounding(table: TokenTable) -> Finding | None:
    """Subtracting a logsumexp in half precision gives multiples of the logits' last bit, which is 1/8 from 16 to 32.

    Rounding only the result is far milder. That is named if it makes up most of the gap, and is no bug.
    """
    grids = {side: grid for side, logp, other in table.sides() if (grid := _grid(logp, other))}
    if grids:
        grid, side = max(grids.values()), next(iter(grids)) if len(grids) == 1 else "both"
        # Two roundings, each uniform. Where the logit is the logsumexp, the error is at most the true value.
        errors = np.minimum(grid / np.sqrt(6), np.abs(table.log_ratio))
        return Finding(
            cause="rounding",
            summary=f"{'Each side' if side == 'both' else f'The {side}'} takes the log-softmax in half precision.",
            evidence=(f"Its log-probabilities are multiples of {grid:g}, so a likely token's is rounded to 0.",),
            remedy="Cast the logits to float32 before the logsumexp or the log-softmax.",
            details={"side": side, "spacing": grid},
            share=table.share_of(errors),
        )

    for side, logp, other in table.sides():
        for dtype, bits in _SIGNIFICANT_BITS.items():
            if _has_only_bits(logp, bits) and not _has_only_bits(other, bits):
                share = table.share_of(np.ldexp(1 / np.sqrt(12), np.frexp(logp)[1] - bits)[logp < 0])
                return None if share < 0.5 else _rounded_result_finding(side, dtype, share)
    return None


def _grid(logp: np.ndarray, other_logp: np.ndarray) -> float | None:
    """The spacing of the values, if even those near 0 lie on a coarse grid."""
    is_nonzero = (logp < -_TOLERANCE) & (logp > -4)
    values, small_values = logp[is_nonzero], logp[(other_logp > -0.25) & (other_logp < -1e-3)]
    if len(np.unique(other_logp[is_nonzero])) < _MIN_VALUES or len(np.unique(values)) < 3:
        return None
    if _fraction_of_multiples(values, _FINEST_GRID) < 0.95:
        return None
    grid = _FINEST_GRID
    while _fraction_of_multiples(values, 2 * grid) > 0.75:
        grid *= 2
    # A rounded result is on the finest grids too, unless it is small.
    is_coarse = grid >= 2.0**-5 or (
        len(small_values) >= _MIN_VALUES and _fraction_of_multiples(small_values, grid) > 0.7
    )
    return grid if is_coarse else None


def _fraction_of_multiples(values: np.ndarray, spacing: float | np.ndarray) -> float:
    return float(np.mean(np.abs(values - np.rint(values / spacing) * spacing) < _TOLERANCE))


def _has_only_bits(logp: np.ndarray, bits: int) -> bool:
    values = logp[logp < -0.1][:1000]
    spacings = np.ldexp(1.0, np.frexp(values)[1] - bits)
    return len(np.unique(values)) >= _MIN_VALUES and _fraction_of_multiples(values, spacings) > 0.95


def _rounded_result_finding(side: str, dtype: str, share: float) -> Finding:
    return Finding(
        cause="rounding",
        summary=f"The {side}'s log-probabilities are rounded to {dtype}, which is most of this small gap.",
        evidence=(f"They have at most {_SIGNIFICANT_BITS[dtype]} significant bits.",),
        remedy="Nothing need be done. To remove it, take the log-softmax in float32 and keep the result so.",
        details={"side": side, "dtype": dtype},
        share=share,
        is_bug=False,
    )
