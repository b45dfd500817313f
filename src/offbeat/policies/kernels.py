"""A float32 MLP in Numba kernels: the forward and backward passes, Adam, and sampling actions.

A network's parameters are one flat buffer that holds, layer by layer, a weight (inputs, outputs) and a bias. The
actor's log standard deviations follow. `sizes` lists the layers' widths from input to output. `activations` and their
gradients, `deltas`, are flat buffers too, with one (batch size, width) block for each entry of `sizes`.
"""

import contextlib
import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numpy import float32

from offbeat.policies.distributions import HALF_LOG_TWO_PI, ILLEGAL_LOGIT
from offbeat.policies.spec import ADAM_BETAS, ADAM_EPSILON

Function = TypeVar("Function", bound=Callable[..., Any])

# Numba's cache watches only a kernel's own file, but keys on its default arguments. Kernels in other
# files take this as one, and so are rebuilt when the subkernels here change.
SOURCE_DIGEST = zlib.crc32(Path(__file__).read_bytes())

ACTIVATIONS = ("tanh", "relu", "elu")
"""A kernel takes an activation as its index here."""
TANH, RELU, ELU = range(3)

CHUNK_SIZE = 256
"""A large batch goes through a network this many examples at a time, which keeps the activations in the cache."""

# Numba gives a literal 0 a type of its own, and would compile a second copy of whatever it is passed to.
ZERO: Any = np.int64(0)

# Everything that lets loops vectorise, except the assumption that no NaN or infinity occurs.
_JIT_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "arcp", "nsz", "afn"}}


class _FaultTolerantCache(FunctionCache):  # type: ignore[misc]
    """Numba's disk cache, made never to stop a run: it recompiles a damaged entry, and skips a failed write."""

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # a damaged pickle can raise anything
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):  # it reads the index first, which may be damaged and read-only
            super().save_overload(signature, compiled)


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It is cached on disk, and releases the GIL."""
    try:
        cache = _FaultTolerantCache(function)
    except RuntimeError:  # no folder is writable: compile in every process
        return numba.njit(**_JIT_OPTIONS)(function)
    compiled = numba.njit(no_cfunc_wrapper=True, **_JIT_OPTIONS)(function)
    compiled._cache = cache  # where `cache=True` would put Numba's
    return compiled


def subkernel(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_JIT_OPTIONS)(function)


@subkernel
def activate(values: np.ndarray, activation: int) -> None:
    """Apply one of `ACTIVATIONS` in place.

    libm does not vectorise. So tanh is a minimax rational fit on [-8, 8], and ELU's exp(x) - 1 is a Taylor series at
    x / 32, doubled five times by expm1(2x) = expm1(x) (expm1(x) + 2). Both are accurate to float32.
    """
    if activation == RELU:
        for i in range(len(values)):
            values[i] = float32(0) if values[i] < 0 else values[i]
        return
    if activation == ELU:
        for i in range(len(values)):
            x = values[i]
            s = (float32(-17) if x < float32(-17) else float32(0) if x > 0 else x) * float32(1 / 32)
            y = ((s * float32(1 / 720) + float32(1 / 120)) * s + float32(1 / 24)) * s + float32(1 / 6)
            y = ((y * s + float32(1 / 2)) * s + float32(1)) * s
            for _ in range(5):
                y *= y + float32(2)
            values[i] = x if x > 0 else y
        return
    for i in range(len(values)):
        x = values[i]
        x = float32(8) if x > float32(8) else x
        x = float32(-8) if x < float32(-8) else x
        s = x * x
        numerator = (float32(1.529244538e-8) * s + float32(2.193911349e-5)) * s + float32(3.574312684e-3)
        numerator = (numerator * s + float32(1.344679478e-1)) * s + float32(1)
        denominator = (float32(8.547688168e-7) * s + float32(3.415717553e-4)) * s + float32(2.617480139e-2)
        denominator = (denominator * s + float32(4.678012409e-1)) * s + float32(1)
        values[i] = x * numerator / denominator


@subkernel
def matrix(buffer: np.ndarray, offset: int, n_rows: int, n_columns: int) -> np.ndarray:
    """A 2D view into a flat buffer."""
    return buffer[offset : offset + n_rows * n_columns].reshape(n_rows, n_columns)


@subkernel
def forward(params: np.ndarray, sizes: np.ndarray, activation: int, activations: np.ndarray, batch_size: int) -> int:
    """Fill `activations` from the inputs in its first block. Return the offset of the outputs' block."""
    param_offset = act_offset = ZERO
    for layer in range(len(sizes) - 1):
        n_in, n_out = sizes[layer], sizes[layer + 1]
        inputs = matrix(activations, act_offset, batch_size, n_in)
        act_offset += batch_size * n_in
        outputs = matrix(activations, act_offset, batch_size, n_out)
        np.dot(inputs, matrix(params, param_offset, n_in, n_out), outputs)
        bias = params[param_offset + n_in * n_out :]
        for example in range(batch_size):
            for j in range(n_out):
                outputs[example, j] += bias[j]
        if layer < len(sizes) - 2:
            activate(activations[act_offset : act_offset + batch_size * n_out], activation)
        param_offset += (n_in + 1) * n_out
    return act_offset


@subkernel
def backward(
    params: np.ndarray,
    grads: np.ndarray,
    sizes: np.ndarray,
    activation: int,
    activations: np.ndarray,
    deltas: np.ndarray,
    batch_size: int,
) -> None:
    """Fill `grads` from the last block of `deltas`, which holds the loss's gradient with respect to the outputs."""
    param_offset = act_offset = ZERO
    for layer in range(len(sizes) - 1):
        param_offset += (sizes[layer] + 1) * sizes[layer + 1]
        act_offset += batch_size * sizes[layer]
    for layer in range(len(sizes) - 2, -1, -1):
        n_in, n_out = sizes[layer], sizes[layer + 1]
        delta = matrix(deltas, act_offset, batch_size, n_out)
        param_offset -= (n_in + 1) * n_out
        act_offset -= batch_size * n_in
        np.dot(matrix(activations, act_offset, batch_size, n_in).T, delta, matrix(grads, param_offset, n_in, n_out))
        bias_grad = grads[param_offset + n_in * n_out :]
        for j in range(n_out):
            bias_grad[j] = 0
        for example in range(batch_size):
            for j in range(n_out):
                bias_grad[j] += delta[example, j]
        if layer == 0:
            break
        np.dot(delta, matrix(params, param_offset, n_in, n_out).T, matrix(deltas, act_offset, batch_size, n_in))
        input_delta, y = deltas[act_offset:], activations[act_offset:]
        if activation == TANH:
            for i in range(batch_size * n_in):
                input_delta[i] *= float32(1) - y[i] * y[i]
        else:
            is_elu = float32(activation == ELU)
            for i in range(batch_size * n_in):
                input_delta[i] *= float32(1) if y[i] > 0 else is_elu * (y[i] + float32(1))


@subkernel
def adam_step(state: np.ndarray, grads: np.ndarray, step: int, learning_rate: float, max_grad_norm: float) -> float:
    """Clip `grads` to `max_grad_norm` and take Adam's `step`-th step. Return the norm before clipping.

    `state` is (3, parameters): the parameters, and their first and second moments.
    """
    params, first, second = state[0], state[1], state[2]
    sum_of_squares = float32(0)
    for i in range(len(grads)):
        sum_of_squares += grads[i] * grads[i]
    norm = math.sqrt(sum_of_squares)
    clip_factor = float32(max_grad_norm / (norm + 1e-6) if norm + 1e-6 > max_grad_norm else 1.0)
    beta1, beta2 = ADAM_BETAS
    step_size = float32(learning_rate / (1 - math.exp(step * math.log(beta1))))
    bias_correction = float32(1 / (1 - math.exp(step * math.log(beta2))))
    for i in range(len(grads)):
        g = grads[i] * clip_factor
        m = float32(beta1) * first[i] + float32(1 - beta1) * g
        v = float32(beta2) * second[i] + float32(1 - beta2) * g * g
        # The moments of an unused weight decay into denormals, which are very slow.
        first[i] = m = float32(0) if abs(m) < float32(1e-30) else m
        second[i] = v = float32(0) if v < float32(1e-30) else v
        params[i] -= step_size * m / (math.sqrt(v * bias_correction) + float32(ADAM_EPSILON))
    return norm


@subkernel
def log_softmax(logits: np.ndarray, probs: np.ndarray, first: int, last: int) -> None:
    """Turn `logits[first:last]` into log-probabilities in place, and write the probabilities to `probs[first:last]`."""
    max_logit = float32(ILLEGAL_LOGIT)
    for k in range(first, last):
        max_logit = logits[k] if logits[k] > max_logit else max_logit
    total = float32(0)
    for k in range(first, last):
        logits[k] -= max_logit
        probs[k] = math.exp(logits[k])
        total += probs[k]
    log_total = math.log(total)
    for k in range(first, last):
        logits[k] -= log_total
        probs[k] /= total


@kernel
def predict(
    params: np.ndarray,
    sizes: np.ndarray,
    activation: int,
    activations: np.ndarray,
    inputs: np.ndarray,
    outputs: np.ndarray,
) -> None:
    """The forward pass for any number of examples. `activations` has room for a chunk."""
    for start in range(0, len(inputs), CHUNK_SIZE):
        size = min(CHUNK_SIZE, len(inputs) - start)
        for i in range(size):
            for j in range(sizes[0]):
                activations[i * sizes[0] + j] = inputs[start + i, j]
        offset = forward(params, sizes, activation, activations, size)
        for i in range(size):
            for j in range(sizes[-1]):
                outputs[start + i, j] = activations[offset + i * sizes[-1] + j]


@kernel
def sample(
    params: np.ndarray,
    sizes: np.ndarray,
    activation: int,
    normalisation: np.ndarray,
    obs_offsets: np.ndarray,
    action_offsets: np.ndarray,
    uses_blas: bool,
    activations: np.ndarray,
    continuous: np.ndarray,
    discrete: np.ndarray,
    masks: np.ndarray,
    noise: np.ndarray,
    actions: np.ndarray,
    logp: np.ndarray,
    t: int,
) -> bool:
    """Sample `actions[t]` and write `logp[t]` for a batch of flattened observations. False if one of those is invalid.

    `normalisation` is (3, continuous columns): the mean, scale and clip. `noise[t]` holds a standard normal for each
    Gaussian and a uniform for each categorical. `masks` is (batch size, options), or empty. Without `uses_blas`,
    examples are computed one by one, so that the result does not depend on how environments are divided among workers.
    """
    n_gaussians, n_outputs = action_offsets[0], sizes[-1]
    log_std, probs = params[len(params) - n_gaussians :], np.empty(n_outputs, np.float32)
    chunk_size = CHUNK_SIZE if uses_blas else 1
    for start in range(0, len(continuous), chunk_size):
        size = min(chunk_size, len(continuous) - start)
        for i in range(size):
            x, example = activations[i * sizes[0] :], start + i
            for j in range(continuous.shape[1]):
                if not math.isfinite(continuous[example, j]):
                    return False
                value, limit = (continuous[example, j] - normalisation[0, j]) * normalisation[1, j], normalisation[2, j]
                x[j] = limit if value > limit else -limit if value < -limit else value
            for j in range(continuous.shape[1], sizes[0]):
                x[j] = 0
            for j in range(discrete.shape[1]):
                if not 0 <= discrete[example, j] < obs_offsets[j + 1] - obs_offsets[j]:
                    return False
                x[obs_offsets[j] + discrete[example, j]] = 1

        if uses_blas:
            offset = forward(params, sizes, activation, activations, size)
        else:
            offset = _forward_one(params, sizes, activation, activations)

        for i in range(size):
            x, example = activations[offset + i * n_outputs :], start + i  # the means and logits
            for k in range(masks.shape[1]):
                if not masks[example, k]:
                    x[n_gaussians + k] = ILLEGAL_LOGIT
            total = 0.0
            for j in range(n_gaussians):
                z = noise[t, example, j]
                actions[t, example, j] = x[j] + math.exp(log_std[j]) * z
                total -= 0.5 * z * z + log_std[j] + HALF_LOG_TWO_PI
            for j in range(len(action_offsets) - 1):
                first, last = action_offsets[j], action_offsets[j + 1]
                log_softmax(x, probs, first, last)
                remaining, chosen = noise[t, example, n_gaussians + j], first
                for k in range(first, last):
                    if probs[k] > 0 and remaining >= 0:  # rounding must never pick an action of probability 0
                        chosen = k
                    remaining -= probs[k]
                actions[t, example, n_gaussians + j] = chosen - first
                total += x[chosen]
            logp[t, example] = total
    return True


@subkernel
def _forward_one(params: np.ndarray, sizes: np.ndarray, activation: int, activations: np.ndarray) -> int:
    """`forward` for one example, without BLAS. Each layer's block starts on a cache line."""
    param_offset = offset = ZERO
    for layer in range(len(sizes) - 1):
        n_in, n_out = sizes[layer], sizes[layer + 1]
        x = activations[offset:]
        offset += (n_in + 15) // 16 * 16
        _affine(params[param_offset:], x, activations[offset:], n_in, n_out)
        if layer < len(sizes) - 2:
            activate(activations[offset : offset + n_out], activation)
        param_offset += (n_in + 1) * n_out
    return offset


@subkernel
def _affine(layer: np.ndarray, x: np.ndarray, y: np.ndarray, n_in: int, n_out: int) -> None:
    """y = x @ weight + bias, for one example. `layer` holds the weight, then the bias."""
    # Unsigned indices spare the test for a negative one, which keeps the loops from vectorising.
    width = np.uint64(n_out)
    for j in range(width):
        y[j] = layer[np.uint64(n_in) * width + j]
    for i in range(n_in):
        value, start = x[i], np.uint64(i) * width
        if value != 0:
            for j in range(width):
                y[j] += value * layer[start + j]
