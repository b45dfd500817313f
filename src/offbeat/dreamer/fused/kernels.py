"""The element-wise parts of Dreamer's layers, their gradients, and LaProp, as Numba kernels on float32 rows.

Each mirrors a function of `offbeat.dreamer` in torch, and writes its results to its last arguments. A `delta` is the
loss's gradient with respect to an activation.
"""

import math

import numpy as np
from numpy import float32

from offbeat.policies.kernels import kernel, subkernel


@subkernel
def _exp(x: float32) -> float32:
    """exp(x) to float32's precision, as 2^n exp(r) with |r| <= ln(2) / 2. Unlike libm's, it vectorises."""
    x = float32(-87) if x < float32(-87) else float32(87) if x > float32(87) else x
    n = np.rint(x * float32(1 / math.log(2)))
    r = x - n * float32(math.log(2))
    series = ((r * float32(1 / 720) + float32(1 / 120)) * r + float32(1 / 24)) * r + float32(1 / 6)
    series = ((series * r + float32(1 / 2)) * r + float32(1)) * r + float32(1)
    return series * np.int32((np.int32(n) + 127) << 23).view(float32)


@subkernel
def _sigmoid(x: float32) -> float32:
    return float32(1) / (float32(1) + _exp(-x))


@subkernel
def _inverse_rms(x: np.ndarray, row: int, epsilon: float) -> float32:
    squares = float32(0)
    for j in range(x.shape[1]):
        squares += x[row, j] * x[row, j]
    return float32(1) / math.sqrt(squares / float32(x.shape[1]) + float32(epsilon))


@subkernel
def _largest(x: np.ndarray, row: int) -> float32:
    """A row's maximum, by integers that are ordered as its floats are. A loop over floats would not vectorise."""
    best = np.int32(-(2**31))
    for k in range(x.shape[1]):
        bits = float32(x[row, k]).view(np.int32)
        best = max(best, np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF)))
    return np.int32(best ^ ((best >> 31) & 0x7FFFFFFF)).view(float32)


@kernel
def norm_silu(x: np.ndarray, gain: np.ndarray, epsilon: float, out: np.ndarray) -> None:
    """SiLU(RMSNorm(x))"""
    for row in range(len(x)):
        scale = _inverse_rms(x, row, epsilon)
        for j in range(len(gain)):
            out[row, j] = x[row, j] * scale * gain[j]
    flat = out.reshape(-1)
    for i in range(len(flat)):
        flat[i] *= _sigmoid(flat[i])


@kernel
def norm_silu_backward(
    x: np.ndarray, gain: np.ndarray, epsilon: float, delta: np.ndarray, gain_gradient: np.ndarray, out: np.ndarray
) -> None:
    """Add to `gain_gradient`, and write the input's delta."""
    scales = np.empty(len(x), float32)
    for row in range(len(x)):
        scales[row] = scale = _inverse_rms(x, row, epsilon)
        for j in range(len(gain)):
            out[row, j] = x[row, j] * scale * gain[j]
    flat, flat_delta = out.reshape(-1), delta.reshape(-1)
    for i in range(len(flat)):
        gate = _sigmoid(flat[i])
        flat[i] = flat_delta[i] * gate * (float32(1) + flat[i] * (float32(1) - gate))
    for row in range(len(x)):
        scale, radial = scales[row], float32(0)
        for j in range(len(gain)):
            product = out[row, j] * x[row, j] * scale
            gain_gradient[j] += product
            radial += product * gain[j]
        radial *= scale / float32(len(gain))
        for j in range(len(gain)):
            out[row, j] = (out[row, j] * gain[j] - x[row, j] * radial) * scale


@kernel
def add_rows(x: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(x)):
        for j in range(len(out)):
            out[j] += x[row, j]


@kernel
def gru(gates: np.ndarray, h: np.ndarray, out: np.ndarray) -> None:
    """The next recurrent state. `gates` is (3, n), before their activations, and the others are (n,)."""
    for i in range(len(h)):
        candidate = float32(2) * _sigmoid(float32(2) * _sigmoid(gates[0, i]) * gates[1, i]) - float32(1)  # tanh
        out[i] = h[i] + _sigmoid(gates[2, i] - float32(1)) * (candidate - h[i])


@kernel
def gru_backward(gates: np.ndarray, h: np.ndarray, delta: np.ndarray, out: np.ndarray) -> None:
    """Write the deltas of the three gates, and then of `h`, to the rows of `out`."""
    one = float32(1)
    for i in range(len(h)):
        reset, update = _sigmoid(gates[0, i]), _sigmoid(gates[2, i] - one)
        candidate = float32(2) * _sigmoid(float32(2) * reset * gates[1, i]) - one
        inner = delta[i] * update * (one - candidate * candidate)
        out[0, i] = inner * gates[1, i] * reset * (one - reset)
        out[1, i] = inner * reset
        out[2, i] = delta[i] * (candidate - h[i]) * update * (one - update)
        out[3, i] = delta[i] * (one - update)


@kernel
def softmax(logits: np.ndarray, unimix: float, out: np.ndarray) -> None:
    """Each row's softmax, mixed with `unimix` of the uniform distribution."""
    rows, classes = logits.shape
    for row in range(rows):
        largest = _largest(logits, row)
        for k in range(classes):
            out[row, k] = logits[row, k] - largest
    flat = out.reshape(-1)
    for i in range(len(flat)):
        flat[i] = _exp(flat[i])
    for row in range(rows):
        total = float32(0)
        for k in range(classes):
            total += out[row, k]
        scale, floor = float32(1 - unimix) / total, float32(unimix / classes)
        for k in range(classes):
            out[row, k] = out[row, k] * scale + floor


@kernel
def softmax_backward(probs: np.ndarray, unimix: float, delta: np.ndarray, out: np.ndarray) -> None:
    rows, classes = probs.shape
    floor = float32(unimix / classes)
    for row in range(rows):
        mean = float32(0)
        for k in range(classes):
            mean += (probs[row, k] - floor) * delta[row, k]
        mean *= float32(1 / (1 - unimix))
        for k in range(classes):
            out[row, k] = (probs[row, k] - floor) * (delta[row, k] - mean)


@kernel
def sample_one_hot(probs: np.ndarray, noise: np.ndarray, out: np.ndarray) -> None:
    """Draw each row's class by the inverse CDF of its uniform `noise`, or take its mode if that is negative."""
    rows, classes = probs.shape
    for row in range(rows):
        remaining, chosen = noise[row], 0
        for k in range(classes):
            chosen = k if (remaining >= 0) & (probs[row, k] > 0) else chosen  # never an illegal action, by rounding
            remaining -= probs[row, k]
            out[row, k] = 0
        if noise[row] < 0:
            for k in range(classes):
                chosen = k if probs[row, k] > probs[row, chosen] else chosen
        out[row, chosen] = 1


@kernel
def two_hot_mean(probs: np.ndarray, bins: np.ndarray, out: np.ndarray) -> None:
    middle = len(bins) // 2
    for row in range(len(probs)):
        lower, upper, positions = probs[row, :middle], probs[row, middle + 1 :], bins[middle + 1 :]
        total = float32(0)
        for k in range(middle):  # opposite bins cancel first, or the outermost would swamp the sum
            total += (upper[k] - lower[np.uint64(middle - 1 - k)]) * positions[k]
        out[row] = total


@kernel
def two_hot_loss(
    logits: np.ndarray, targets: np.ndarray, bins: np.ndarray, probs: np.ndarray, losses: np.ndarray
) -> None:
    """Write each row's cross-entropy to its targets, and turn its softmax, `probs`, into that loss's gradient."""
    for row in range(len(logits)):
        log_divisor = _largest(logits, row) - math.log(_largest(probs, row))
        losses[row] = targets.shape[1] * log_divisor
        for k in range(len(bins)):
            probs[row, k] *= float32(targets.shape[1])
        for i in range(targets.shape[1]):
            target = targets[row, i]
            target = bins[0] if target < bins[0] else bins[-1] if target > bins[-1] else target
            above = 1
            for k in range(1, len(bins) - 1):
                above += bins[np.uint64(k)] < target
            weight_above = (target - bins[above - 1]) / (bins[above] - bins[above - 1])
            for k, weight in ((above - 1, float32(1) - weight_above), (above, weight_above)):
                losses[row] -= weight * logits[row, k]
                probs[row, k] -= weight


@kernel
def laprop_step(
    parameters: np.ndarray,
    gradients: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    momentum: np.ndarray,
    squares: np.ndarray,
    constants: tuple[float, float, float, float, float],
    step: int,
    learning_rate: float,
) -> float:
    """`LaProp.step` on flat buffers, in which tensors begin at `starts`. The optimiser's state has no gaps."""
    beta1, beta2, epsilon, clip_ratio, min_parameter_norm = constants
    step_size = float32(learning_rate / (1 - math.exp(step * math.log(beta1))))
    bias_correction = float32(1 / (1 - math.exp(step * math.log(beta2))))
    total, offset = 0.0, 0
    for tensor in range(len(starts)):
        start, size = starts[tensor], sizes[tensor]
        p, g, m, v = parameters[start:], gradients[start:], momentum[offset:], squares[offset:]
        offset += size
        gradient_squares = parameter_squares = float32(0)
        for i in range(size):
            gradient_squares += g[i] * g[i]
            parameter_squares += p[i] * p[i]
        total += float(gradient_squares)
        max_norm = clip_ratio * max(math.sqrt(parameter_squares), min_parameter_norm)
        clip_factor = float32(1 / max(1.0, math.sqrt(gradient_squares) / max_norm))
        for i in range(size):
            clipped = g[i] * clip_factor
            v[i] += float32(1 - beta2) * (clipped * clipped - v[i])
            m[i] += float32(1 - beta1) * (clipped / (math.sqrt(v[i] * bias_correction) + float32(epsilon)) - m[i])
            p[i] -= step_size * m[i]
    return math.sqrt(total)
