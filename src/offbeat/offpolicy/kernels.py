"""An MLP with layer normalisation and ReLU in Numba kernels: the forward and backward passes, and Adam.

Parameters and `sizes` are laid out as in `offbeat.policies.kernels`. A pass works in `scratch`, whose rows are named
below. Each is flat, with one (batch size, width) block for each entry of `sizes`.
"""

import math
import zlib
from pathlib import Path

import numpy as np
from numpy import float32

from offbeat.offpolicy.engine import ADAM_EPSILON
from offbeat.policies import kernels
from offbeat.policies.kernels import ZERO, matrix, subkernel
from offbeat.policies.spec import ADAM_BETAS, LAYER_NORM_EPSILON

SOURCE_DIGEST = zlib.crc32(
    Path(__file__).read_bytes() + Path(__file__).with_name("team.py").read_bytes(), kernels.SOURCE_DIGEST
)
"""A default argument for kernels that call these, as `offbeat.policies.kernels` explains."""

WEIGHTS, FIRST_MOMENT, SECOND_MOMENT, TARGET = range(4)
"""The rows of a network's `state`, in the order of `STATE_ROWS`."""
ACTIVATIONS, NORMALISED, INVERSE_STDS, DELTAS = range(4)
SCRATCH_ROWS = 4


@subkernel
def inputs_of(scratch: np.ndarray, sizes: np.ndarray, batch_size: int) -> np.ndarray:
    """Where `forward` reads its inputs."""
    return matrix(scratch[ACTIVATIONS], ZERO, batch_size, sizes[0])


@subkernel
def outputs_of(scratch: np.ndarray, sizes: np.ndarray, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Where `forward` writes its outputs, and where `backward` reads the loss's gradient with respect to them."""
    offset = ZERO
    for layer in range(len(sizes) - 1):
        offset += batch_size * sizes[layer]
    width = sizes[len(sizes) - 1]
    return matrix(scratch[ACTIVATIONS], offset, batch_size, width), matrix(scratch[DELTAS], offset, batch_size, width)


@subkernel
def copy_block(source: np.ndarray, destination: np.ndarray, first_column: int) -> None:
    """Copy a matrix into `destination` from `first_column` on. Numba's slice assignment is far slower."""
    start = np.uint64(first_column)  # unsigned, so that no test for a negative index keeps the loop from vectorising
    for row in range(source.shape[0]):
        for j in range(np.uint64(source.shape[1])):
            destination[row, start + j] = source[row, j]


@subkernel
def forward(params: np.ndarray, sizes: np.ndarray, scratch: np.ndarray, batch_size: int) -> None:
    param_offset = offset = ZERO
    for layer in range(len(sizes) - 1):
        n_in, n_out = sizes[layer], sizes[layer + 1]
        inputs = matrix(scratch[ACTIVATIONS], offset, batch_size, n_in)
        offset += batch_size * n_in
        outputs = matrix(scratch[ACTIVATIONS], offset, batch_size, n_out)
        np.dot(inputs, matrix(params, param_offset, n_in, n_out), outputs)
        bias = params[param_offset + n_in * n_out :]
        if layer < len(sizes) - 2:
            normalised = matrix(scratch[NORMALISED], offset, batch_size, n_out)
            _normalise_and_rectify(outputs, bias, normalised, scratch[INVERSE_STDS][offset:])
        else:
            for row in range(batch_size):
                for j in range(n_out):
                    outputs[row, j] += bias[j]
        param_offset += (n_in + 1) * n_out


@subkernel
def backward(params: np.ndarray, sizes: np.ndarray, scratch: np.ndarray, batch_size: int, grads: np.ndarray) -> None:
    """Fill `DELTAS` back to the first layer's outputs, and `grads` too unless it is empty."""
    param_offset = offset = ZERO
    for layer in range(len(sizes) - 1):
        param_offset += (sizes[layer] + 1) * sizes[layer + 1]
        offset += batch_size * sizes[layer]
    for layer in range(len(sizes) - 2, -1, -1):
        n_in, n_out = sizes[layer], sizes[layer + 1]
        delta = matrix(scratch[DELTAS], offset, batch_size, n_out)
        param_offset -= (n_in + 1) * n_out
        offset -= batch_size * n_in
        if len(grads):
            inputs = matrix(scratch[ACTIVATIONS], offset, batch_size, n_in)
            np.dot(inputs.T, delta, matrix(grads, param_offset, n_in, n_out))
            bias_grad = grads[param_offset + n_in * n_out :]
            for j in range(n_out):
                bias_grad[j] = 0
            for row in range(batch_size):
                for j in range(n_out):
                    bias_grad[j] += delta[row, j]
        if layer:
            input_delta = matrix(scratch[DELTAS], offset, batch_size, n_in)
            np.dot(delta, matrix(params, param_offset, n_in, n_out).T, input_delta)
            normalised = matrix(scratch[NORMALISED], offset, batch_size, n_in)
            _backward_through_normalisation(input_delta, normalised, scratch[INVERSE_STDS][offset:])


@subkernel
def backward_to_inputs(params: np.ndarray, sizes: np.ndarray, scratch: np.ndarray, out: np.ndarray) -> None:
    """After `backward`, write the gradient with respect to the last inputs into `out`, (batch size, those inputs)."""
    batch_size, count = out.shape
    delta = matrix(scratch[DELTAS], batch_size * sizes[0], batch_size, sizes[1])
    np.dot(delta, matrix(params, (sizes[0] - count) * sizes[1], count, sizes[1]).T, out)


@subkernel
def _normalise_and_rectify(
    values: np.ndarray, bias: np.ndarray, normalised: np.ndarray, inverse_stds: np.ndarray
) -> None:
    """Add the bias, normalise each row, and apply ReLU, in place."""
    batch_size, width = values.shape
    for row in range(batch_size):
        total = float32(0)
        for j in range(width):
            values[row, j] += bias[j]
            total += values[row, j]
        mean, sum_of_squares = total / float32(width), float32(0)
        for j in range(width):
            sum_of_squares += (values[row, j] - mean) * (values[row, j] - mean)
        inverse_std = float32(1) / math.sqrt(sum_of_squares / float32(width) + float32(LAYER_NORM_EPSILON))
        inverse_stds[row] = inverse_std
        for j in range(width):
            x = (values[row, j] - mean) * inverse_std
            normalised[row, j] = x
            values[row, j] = float32(0) if x < 0 else x


@subkernel
def _backward_through_normalisation(delta: np.ndarray, normalised: np.ndarray, inverse_stds: np.ndarray) -> None:
    """With x normalised and g = delta where x > 0, set delta to (g - mean(g) - x * mean(g * x)) / std."""
    batch_size, width = delta.shape
    for row in range(batch_size):
        total = weighted_total = float32(0)
        for j in range(width):
            g = delta[row, j] * float32(normalised[row, j] > 0)
            delta[row, j] = g
            total += g
            weighted_total += g * normalised[row, j]
        mean, weighted_mean, inverse_std = total / float32(width), weighted_total / float32(width), inverse_stds[row]
        for j in range(width):
            delta[row, j] = (delta[row, j] - mean - normalised[row, j] * weighted_mean) * inverse_std


@subkernel
def adam_step(state: np.ndarray, start: int, grads: np.ndarray, step: int, learning_rate: float, tau: float) -> None:
    """Take Adam's `step`-th step on the parameters from `start` on, and move their targets `tau` of the way to them."""
    params, target = state[WEIGHTS][start:], state[TARGET][start:]
    first, second = state[FIRST_MOMENT][start:], state[SECOND_MOMENT][start:]
    beta1, beta2 = ADAM_BETAS
    step_size = float32(learning_rate / (1 - math.exp(step * math.log(beta1))))
    bias_correction = float32(1 / (1 - math.exp(step * math.log(beta2))))
    for i in range(len(grads)):
        g = grads[i]
        m = float32(beta1) * first[i] + float32(1 - beta1) * g
        v = float32(beta2) * second[i] + float32(1 - beta2) * g * g
        # The moments of an unused weight decay into denormals, which are very slow.
        first[i] = m = float32(0) if abs(m) < float32(1e-30) else m
        second[i] = v = float32(0) if v < float32(1e-30) else v
        params[i] -= step_size * m / (math.sqrt(v * bias_correction) + float32(ADAM_EPSILON))
    for i in range(len(grads)):
        target[i] += float32(tau) * (params[i] - target[i])


@subkernel
def adam_step_on_half(
    state: np.ndarray, grads: np.ndarray, task: int, step: int, learning_rate: float, tau: float
) -> None:
    """`adam_step` on a task's half of the parameters. `grads` has a row for each half of a batch."""
    half = grads.shape[1] // 2
    total, other = grads[0][task * half : (task + 1) * half], grads[1][task * half :]
    for i in range(half):
        total[i] += other[i]
    adam_step(state, task * half, total, step, learning_rate, tau)
