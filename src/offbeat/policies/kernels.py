"""A float32 MLP, compiled by Numba: forward, backward, Adam and sampling.

A network is one flat buffer holding, layer by layer, a weight (inputs, outputs) and a bias; the
actor's log standard deviations follow. `sizes` lists the widths from input to output. Activations
and their gradients live in flat buffers too: one (rows, width) block for each entry of `sizes`.
"""

import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from numpy import float32

from offbeat.policies.heads import HALF_LOG_TWO_PI, ILLEGAL_LOGIT
from offbeat.policies.kernel_cache import DispensableCache
from offbeat.policies.spec import ADAM_BETAS, ADAM_EPSILON

Function = TypeVar("Function", bound=Callable[..., Any])

# Numba's cache watches only a kernel's own file, but keys on its default arguments. Kernels in other
# files take this as one, and so are rebuilt when the helpers here change.
SOURCE_DIGEST = zlib.crc32(Path(__file__).read_bytes())

# Numba gives a literal 0 a type of its own, and would compile a second copy of whatever it is passed to.
ZERO: Any = np.int64(0)

# Everything that lets loops vectorise, except the assumption that no NaN or infinity occurs.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "arcp", "nsz", "afn"}}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It is cached on disk, and releases the GIL."""
    try:
        cache = DispensableCache(function)
    except RuntimeError:  # no folder is writable: compile in every process
        return numba.njit(**_OPTIONS)(function)
    compiled = numba.njit(no_cfunc_wrapper=True, **_OPTIONS)(function)
    compiled._cache = cache  # as `cache=True` sets its own
    return compiled


def helper(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


@helper
def activate(values: np.ndarray, relu: bool) -> None:
    """In place. tanh is a minimax rational fit on [-8, 8], good to float32, since libm's does not vectorise."""
    if relu:
        for i in range(len(values)):
            values[i] = float32(0) if values[i] < 0 else values[i]
        return
    for i in range(len(values)):
        x = values[i]
        x = float32(8) if x > float32(8) else x
        x = float32(-8) if x < float32(-8) else x
        s = x * x
        top = (float32(1.529244538e-8) * s + float32(2.193911349e-5)) * s + float32(3.574312684e-3)
        top = (top * s + float32(1.344679478e-1)) * s + float32(1)
        bottom = (float32(8.547688168e-7) * s + float32(3.415717553e-4)) * s + float32(2.617480139e-2)
        bottom = (bottom * s + float32(4.678012409e-1)) * s + float32(1)
        values[i] = x * top / bottom


@helper
def matrix(buffer: np.ndarray, start: int, rows: int, columns: int) -> np.ndarray:
    return buffer[start : start + rows * columns].reshape(rows, columns)


@helper
def forward(params: np.ndarray, sizes: np.ndarray, relu: bool, acts: np.ndarray, rows: int) -> int:
    """Fill `acts` from its first block. Returns where the outputs' block starts."""
    at_param = at_act = ZERO
    for layer in range(len(sizes) - 1):
        n_in, n_out = sizes[layer], sizes[layer + 1]
        inputs = matrix(acts, at_act, rows, n_in)
        at_act += rows * n_in
        outputs = matrix(acts, at_act, rows, n_out)
        np.dot(inputs, matrix(params, at_param, n_in, n_out), outputs)
        bias = params[at_param + n_in * n_out :]
        for row in range(rows):
            for j in range(n_out):
                outputs[row, j] += bias[j]
        if layer < len(sizes) - 2:
            activate(acts[at_act : at_act + rows * n_out], relu)
        at_param += (n_in + 1) * n_out
    return at_act


@helper
def backward(
    params: np.ndarray,
    grads: np.ndarray,
    sizes: np.ndarray,
    relu: bool,
    acts: np.ndarray,
    deltas: np.ndarray,
    rows: int,
) -> None:
    """Fill the layers' `grads` from the last block of `deltas`, the loss's gradient in the outputs."""
    at_param = at_act = ZERO
    for layer in range(len(sizes) - 1):
        at_param += (sizes[layer] + 1) * sizes[layer + 1]
        at_act += rows * sizes[layer]
    for layer in range(len(sizes) - 2, -1, -1):
        n_in, n_out = sizes[layer], sizes[layer + 1]
        delta = matrix(deltas, at_act, rows, n_out)
        at_param -= (n_in + 1) * n_out
        at_act -= rows * n_in
        np.dot(matrix(acts, at_act, rows, n_in).T, delta, matrix(grads, at_param, n_in, n_out))
        bias_grad = grads[at_param + n_in * n_out :]
        for j in range(n_out):
            bias_grad[j] = 0
        for row in range(rows):
            for j in range(n_out):
                bias_grad[j] += delta[row, j]
        if layer == 0:
            break
        np.dot(delta, matrix(params, at_param, n_in, n_out).T, matrix(deltas, at_act, rows, n_in))
        below, y = deltas[at_act:], acts[at_act:]
        for i in range(rows * n_in):
            below[i] *= float32(y[i] > 0) if relu else float32(1) - y[i] * y[i]


@helper
def adam_step(state: np.ndarray, grads: np.ndarray, step: int, rate: float, max_norm: float) -> float:
    """Clip `grads` to `max_norm` and take Adam's `step`-th step. Returns the norm before clipping.

    `state` is (3, parameters): the parameters and their two moments.
    """
    params, first, second = state[0], state[1], state[2]
    squares = float32(0)
    for i in range(len(grads)):
        squares += grads[i] * grads[i]
    norm = math.sqrt(squares)
    shrink = float32(max_norm / (norm + 1e-6) if norm + 1e-6 > max_norm else 1.0)
    beta1, beta2 = ADAM_BETAS
    step_size = float32(rate / (1 - math.exp(step * math.log(beta1))))
    second_debias = float32(1 / (1 - math.exp(step * math.log(beta2))))
    for i in range(len(grads)):
        g = grads[i] * shrink
        m = float32(beta1) * first[i] + float32(1 - beta1) * g
        v = float32(beta2) * second[i] + float32(1 - beta2) * g * g
        # The moments of an unused weight decay into denormals, which are very slow.
        first[i] = m = float32(0) if abs(m) < float32(1e-30) else m
        second[i] = v = float32(0) if v < float32(1e-30) else v
        params[i] -= step_size * m / (math.sqrt(v * second_debias) + float32(ADAM_EPSILON))
    return norm


@helper
def log_softmax(logits: np.ndarray, probs: np.ndarray, first: int, last: int) -> None:
    """Turn logits[first:last] into log-probabilities in place, and write the probabilities beside them."""
    largest = float32(ILLEGAL_LOGIT)
    for k in range(first, last):
        largest = logits[k] if logits[k] > largest else largest
    total = float32(0)
    for k in range(first, last):
        logits[k] -= largest
        probs[k] = math.exp(logits[k])
        total += probs[k]
    log_total = math.log(total)
    for k in range(first, last):
        logits[k] -= log_total
        probs[k] /= total


@kernel
def predict(params: np.ndarray, sizes: np.ndarray, relu: bool, acts: np.ndarray, rows: int) -> int:
    return forward(params, sizes, relu, acts, rows)


@kernel
def sample(
    params: np.ndarray,
    sizes: np.ndarray,
    relu: bool,
    standardise: np.ndarray,
    obs_offsets: np.ndarray,
    action_offsets: np.ndarray,
    scratch: np.ndarray,
    continuous: np.ndarray,
    choices: np.ndarray,
    masks: np.ndarray,
    noise: np.ndarray,
    actions: np.ndarray,
    logp: np.ndarray,
    t: int,
) -> bool:
    """Write `actions[t]` and `logp[t]` for flattened observations. False if one of those is unusable.

    `standardise` is (3, continuous columns): mean, scale and clip. `noise[t]` holds a standard normal for
    each Gaussian and a uniform for each choice. `masks` is (rows, options), or empty. Rows are computed
    one by one, without BLAS, so that a row's result does not depend on how environments are shared.
    """
    gaussians = action_offsets[0]
    log_std = params[len(params) - gaussians :]
    for row in range(len(continuous)):
        x, y = scratch[0], scratch[1]
        for j in range(continuous.shape[1]):
            if not math.isfinite(continuous[row, j]):
                return False
            value, limit = (continuous[row, j] - standardise[0, j]) * standardise[1, j], standardise[2, j]
            x[j] = limit if value > limit else -limit if value < -limit else value
        for j in range(continuous.shape[1], sizes[0]):
            x[j] = 0
        for j in range(choices.shape[1]):
            if not 0 <= choices[row, j] < obs_offsets[j + 1] - obs_offsets[j]:
                return False
            x[obs_offsets[j] + choices[row, j]] = 1

        at = 0
        for layer in range(len(sizes) - 1):
            n_in, n_out = sizes[layer], sizes[layer + 1]
            _affine(params[at:], x, y, n_in, n_out)
            if layer < len(sizes) - 2:
                activate(y[:n_out], relu)
            at += (n_in + 1) * n_out
            x, y = y, x

        for k in range(masks.shape[1]):
            if not masks[row, k]:
                x[gaussians + k] = ILLEGAL_LOGIT
        total = 0.0
        for j in range(gaussians):
            z = noise[t, row, j]
            actions[t, row, j] = x[j] + math.exp(log_std[j]) * z
            total -= 0.5 * z * z + log_std[j] + HALF_LOG_TWO_PI
        for j in range(len(action_offsets) - 1):
            first, last = action_offsets[j], action_offsets[j + 1]
            log_softmax(x, y, first, last)
            left, chosen = noise[t, row, gaussians + j], first
            for k in range(first, last):
                if y[k] > 0 and left >= 0:  # rounding must never pick an impossible option
                    chosen = k
                left -= y[k]
            actions[t, row, gaussians + j] = chosen - first
            total += x[chosen]
        logp[t, row] = total
    return True


@helper
def _affine(layer: np.ndarray, x: np.ndarray, y: np.ndarray, n_in: int, n_out: int) -> None:
    # Unsigned indices spare the test for a negative one, which keeps the loops from vectorising.
    width = np.uint64(n_out)
    for j in range(width):
        y[j] = layer[np.uint64(n_in) * width + j]
    for i in range(n_in):
        value, start = x[i], np.uint64(i) * width
        if value != 0:
            for j in range(width):
                y[j] += value * layer[start + j]
