"""SAC's action distribution and critics in NumPy.

The actor's `outputs` are (batch size, 2 * dimensions): a Gaussian's means, then its unbounded log standard deviations.
A raw action is the tanh of a sample. A critic's outputs are the logits of a distribution of the return over `atoms`.
"""

import numpy as np

from offbeat.policies.distributions import HALF_LOG_TWO_PI

# The log standard deviation is LOG_STD_CENTRE + LOG_STD_RADIUS * tanh(output), and so lies in [-5, 2].
LOG_STD_CENTRE, LOG_STD_RADIUS = -1.5, 3.5
MAX_VALUE = 5.0
"""The atoms span from minus this to this, in units of the policy's `value_scale`."""
_MAX_INVERTIBLE_ACTION = 1 - 1e-6


def sample(outputs: np.ndarray, noise: np.ndarray | float) -> np.ndarray:
    """The raw actions for standard normal `noise`, (batch size, dimensions). A noise of 0 is deterministic."""
    mean, log_std = _mean_and_log_std(outputs)
    return np.tanh(mean + np.exp(log_std) * noise)


def log_prob(outputs: np.ndarray, raw_actions: np.ndarray) -> np.ndarray:
    """The log-density of each raw action: (batch size,). One on a bound is moved just inside it."""
    mean, log_std = _mean_and_log_std(outputs)
    actions = raw_actions.astype(np.float64).clip(-_MAX_INVERTIBLE_ACTION, _MAX_INVERTIBLE_ACTION)
    noise = (np.arctanh(actions) - mean) * np.exp(-log_std)
    return -(0.5 * noise**2 + log_std + HALF_LOG_TWO_PI + np.log1p(-(actions**2))).sum(axis=1)


def log_std_output(std: float) -> float:
    """The actor's output that gives this standard deviation."""
    return float(np.arctanh((np.log(std) - LOG_STD_CENTRE) / LOG_STD_RADIUS))


def atoms(count: int) -> np.ndarray:
    """The evenly spaced returns that a critic gives probabilities to."""
    return np.linspace(-MAX_VALUE, MAX_VALUE, count, dtype=np.float32)


def expected_value(logits: np.ndarray) -> np.ndarray:
    """The mean of each of a critic's distributions: (batch size, atoms) to (batch size,)."""
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return weights @ atoms(logits.shape[1]) / weights.sum(axis=1)


def _mean_and_log_std(outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    dimensions = outputs.shape[1] // 2
    return outputs[:, :dimensions], LOG_STD_CENTRE + LOG_STD_RADIUS * np.tanh(outputs[:, dimensions:])
