"""The action distribution in NumPy: a diagonal Gaussian times independent categoricals.

`outputs` is the actor's (batch size, layout.width): the means, then the logits. A `mask` is boolean, (batch size,
options), and true where an action is legal. The options of all the categoricals stand side by side.
"""

import itertools
import math

import numpy as np

from offbeat.envs.layout import Layout

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
# Finite, so that an illegal action's p log p is 0 rather than NaN.
ILLEGAL_LOGIT = -1e30


def log_softmax(layout: Layout, outputs: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """A copy of `outputs` with each categorical's logits turned into log-probabilities, and the means unchanged."""
    result = outputs.copy()
    if mask is not None:
        result[:, layout.n_continuous :][~mask] = ILLEGAL_LOGIT
    for first, last in itertools.pairwise(layout.choice_offsets):
        logits = np.ascontiguousarray(result[:, first:last].T)  # NumPy is slow to reduce a short last axis
        logits -= logits.max(axis=0)
        result[:, first:last] = (logits - np.log(np.exp(logits).sum(axis=0))).T
    return result


def log_prob(
    layout: Layout, outputs: np.ndarray, log_std: np.ndarray, raw_actions: np.ndarray, mask: np.ndarray | None = None
) -> np.ndarray:
    """The log-probability, or log-density, of each raw action: (batch size,)."""
    n_gaussians = layout.n_continuous
    result = np.zeros(len(outputs), np.float32)
    if n_gaussians:
        z = (raw_actions[:, :n_gaussians] - outputs[:, :n_gaussians]) * np.exp(-log_std)
        result -= 0.5 * np.einsum("ij,ij->i", z, z) + (log_std + HALF_LOG_TWO_PI).sum()
    if len(layout.choice_sizes):
        chosen = raw_actions[:, n_gaussians:].astype(np.int64) + layout.choice_offsets[:-1]
        result += np.take_along_axis(log_softmax(layout, outputs, mask), chosen, axis=1).sum(axis=1)
    return result


def log_tail_over_density(
    outputs: np.ndarray, log_std: np.ndarray, values: np.ndarray, sides: np.ndarray
) -> np.ndarray:
    """For each Gaussian, log(mass beyond `values` / density there). A side of 1 is above, and -1 below."""
    from scipy.special import log_ndtr

    z = (values - outputs[:, : values.shape[1]]).astype(np.float64) * np.exp(-log_std)
    return log_ndtr(-sides * z) + 0.5 * z**2 + log_std + HALF_LOG_TWO_PI


def select_actions(
    layout: Layout,
    outputs: np.ndarray,
    log_std: np.ndarray,
    mask: np.ndarray | None,
    rng: np.random.Generator | None,
) -> np.ndarray:
    """Sample raw actions, with the Gumbel-max trick for the categoricals. Without `rng`, return the mode."""
    n_gaussians, scores = layout.n_continuous, outputs.copy()
    if rng is not None:
        scores[:, :n_gaussians] += np.exp(log_std) * rng.standard_normal((len(scores), n_gaussians))
        scores[:, n_gaussians:] += rng.gumbel(size=scores[:, n_gaussians:].shape)
    if mask is not None:
        scores[:, n_gaussians:][~mask] = -np.inf
    raw_actions = scores[:, : n_gaussians + len(layout.choice_sizes)].copy()
    for index, (first, last) in enumerate(itertools.pairwise(layout.choice_offsets)):
        raw_actions[:, n_gaussians + index] = scores[:, first:last].argmax(axis=1)
    return raw_actions


def sample_choices(layout: Layout, probabilities: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """(batch size, choices): the options at these quantiles of `probabilities`, which is (batch size, options)."""
    choices = np.empty(uniform.shape, np.int64)
    for index, (first, last) in enumerate(itertools.pairwise(layout.choice_offsets - layout.n_continuous)):
        cumulative = probabilities[:, first:last].cumsum(axis=1)
        choices[:, index] = (cumulative <= uniform[:, index, None] * cumulative[:, -1:]).sum(axis=1)
    return choices


def max_entropy(layout: Layout) -> float:
    """The entropy of the categoricals when all are uniform."""
    return float(np.log(layout.choice_sizes).sum())
