"""A live test of whether a sampler has the weights that it was last sent.

The trainer scores the sampler's tokens under those weights, and under the last ones that the sampler was seen to
have. The sampler's own values lie nearer to whichever it uses. While the two are too alike to tell apart the test
waits, and they move further apart with each update.
"""

from typing import Literal

import numpy as np

from offbeat.intervals import sign_test

MIN_TOKENS = 32
_MAX_GAP_RATIO = 0.5
_SIGNIFICANCE_LEVEL = 1e-4
# In nats. Below this, two sets of weights differ by little more than float32 rounds.
_MIN_DIFFERENCE = 1e-4


def distinguishing_tokens(logp_sampler: np.ndarray, logp_sent: np.ndarray, logp_earlier: np.ndarray) -> np.ndarray:
    """(tokens, 3): the three values of each token at which the two sets of weights differ. Repeats count once."""
    rows = np.column_stack([logp_sampler, logp_sent, logp_earlier])
    rows = rows[np.isfinite(rows).all(axis=1)]
    return np.unique(rows[np.abs(rows[:, 1] - rows[:, 2]) > _MIN_DIFFERENCE], axis=0)


def weights_in_use(tokens: np.ndarray) -> Literal["sent", "earlier"] | None:
    """Which weights the sampler's values follow, from `distinguishing_tokens`. None if that is not clear."""
    to_sent, to_earlier = np.abs(tokens[:, :1] - tokens[:, 1:]).T

    def is_clearly_smaller(gaps: np.ndarray, others: np.ndarray) -> bool:
        p_value = sign_test(wins=int((others < gaps).sum()), losses=int((gaps < others).sum()))
        return p_value < _SIGNIFICANCE_LEVEL and gaps.mean() < _MAX_GAP_RATIO * others.mean()

    if is_clearly_smaller(to_sent, to_earlier):
        return "sent"
    return "earlier" if is_clearly_smaller(to_earlier, to_sent) else None
