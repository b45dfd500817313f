"""The action distribution in NumPy: a diagonal Gaussian times independent categoricals.

`outputs` is the actor's (n, layout.width). A `mask` is boolean (n, options), True where legal, with
the options of all choices side by side.
"""

import itertools
import math

import numpy as np

from offbeat.envs.layout import Layout

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
# Finite, so that an illegal option's p log p is 0 rather than NaN.
ILLEGAL_LOGIT = -1e30


def log_softmax(layout: Layout, outputs: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """`outputs` with each choice's logits turned into log-probabilities, and the means as they were."""
    result = outputs.copy()
    if mask is not None:
        result[:, layout.n_continuous :][~mask] = ILLEGAL_LOGIT
    for first, last in itertools.pairwise(layout.choice_offsets):
        logits = np.ascontiguousarray(result[:, first:last].T)  # NumPy is slow to reduce a short last axis
        logits -= logits.max(axis=0)
        result[:, first:last] = (logits - np.log(np.exp(logits).sum(axis=0))).T
    return result


def log_prob(
    layout: Layout, outputs: np.ndarray, log_std: np.ndarray, raw: np.ndarray, mask: np.ndarray | None = None
) -> np.ndarray:
    """(n,) log-densities of the raw actions."""
    gaussians = layout.n_continuous
    result = np.zeros(len(outputs), np.float32)
    if gaussians:
        z = (raw[:, :gaussians] - outputs[:, :gaussians]) * np.exp(-log_std)
        result -= 0.5 * np.einsum("ij,ij->i", z, z) + (log_std + HALF_LOG_TWO_PI).sum()
    if len(layout.choice_sizes):
        chosen = raw[:, gaussians:].astype(np.int64) + layout.choice_offsets[:-1]
        result += np.take_along_axis(log_softmax(layout, outputs, mask), chosen, axis=1).sum(axis=1)
    return result


def choose(
    layout: Layout,
    outputs: np.ndarray,
    log_std: np.ndarray,
    mask: np.ndarray | None,
    rng: np.random.Generator | None,
) -> np.ndarray:
    """Raw actions: a sample, or the mode if there is no `rng`."""
    gaussians, scores = layout.n_continuous, outputs.copy()
    if rng is not None:
        scores[:, :gaussians] += np.exp(log_std) * rng.standard_normal((len(scores), gaussians))
        scores[:, gaussians:] += rng.gumbel(size=scores[:, gaussians:].shape)
    if mask is not None:
        scores[:, gaussians:][~mask] = -np.inf
    raw = scores[:, : gaussians + len(layout.choice_sizes)].copy()
    for choice, (first, last) in enumerate(itertools.pairwise(layout.choice_offsets)):
        raw[:, gaussians + choice] = scores[:, first:last].argmax(axis=1)
    return raw


def largest_entropy(layout: Layout) -> float:
    """The entropy of the choices when every option is equally likely."""
    return float(np.log(layout.choice_sizes).sum())
