"""DQN's gradient steps as a Numba kernel, with hand-derived gradients of the loss in `offbeat.dqn.losses`.

Two threads share each step: each takes half of the batch, and then half of the parameters.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32

from offbeat.dqn.losses import MARGIN, STATS
from offbeat.offpolicy.engine import Batches, UpdatePlan
from offbeat.offpolicy.kernels import (
    SOURCE_DIGEST,
    TARGET,
    WEIGHTS,
    adam_step_on_half,
    backward,
    copy_block,
    forward,
    inputs_of,
    outputs_of,
)
from offbeat.offpolicy.team import claim_task, finish_task, half_of
from offbeat.policies.kernels import ZERO, kernel, subkernel

_TD_LOSS, _Q_VALUE, _IMITATION_LOSS = range(len(STATS))


class QNetwork(NamedTuple):
    state: np.ndarray
    """(`STATE_ROWS`, parameters)"""
    sizes: np.ndarray
    offsets: np.ndarray
    """Those of its `QHeads`."""
    tau: float
    scratch: np.ndarray
    grads: np.ndarray
    """For each half of the batch."""


@kernel
def train(
    progress: np.ndarray,
    thread: int,
    network: QNetwork,
    batches: Batches,
    plan: UpdatePlan,
    stats: np.ndarray,
    _cache_key: int = SOURCE_DIGEST,
) -> None:
    """Take a gradient step on each of the `batches`, whose actions and masks are in the network's columns.

    `stats` is (batches, 2, `STATS`), and gets each task's share.
    """
    n_phases = 2 * len(batches.returns)
    while True:
        phase, task = claim_task(progress, thread, n_phases)
        if phase == n_phases:
            return
        k, is_stepping = divmod(phase, 2)
        if is_stepping:
            step = plan.updates_before + k + 1
            adam_step_on_half(network.state, network.grads, task, step, plan.learning_rate, network.tau)
        else:
            _gradient(network, task, batches, k, plan.imitation_coef, stats[k, task])
        finish_task(progress, phase, task)


@subkernel
def _gradient(network: QNetwork, task: int, batches: Batches, k: int, imitation_coef: float, stats: np.ndarray) -> None:
    batch_size, offsets, n_heads = batches.returns.shape[1], network.offsets, len(network.offsets) - 1
    start, stop = half_of(batch_size, task)
    count, params, sizes, scratch = stop - start, network.state[WEIGHTS], network.sizes, network.scratch[task]
    inputs, (outputs, delta) = inputs_of(scratch, sizes, count), outputs_of(scratch, sizes, count)

    # The network picks the next action, and its target gives the value.
    copy_block(batches.next_features[k, start:stop], inputs, ZERO)
    forward(params, sizes, scratch, count)
    next_columns = _best_columns(outputs, offsets, batches.next_masks[k, start:stop])
    forward(network.state[TARGET], sizes, scratch, count)
    next_values = _q_values(outputs, offsets, next_columns)

    copy_block(batches.features[k, start:stop], inputs, ZERO)
    forward(params, sizes, scratch, count)
    columns = batches.actions[k, start:stop]
    values = _q_values(outputs, offsets, columns)
    for row in range(count):
        error = values[row] - batches.returns[k, start + row] - batches.discounts[k, start + row] * next_values[row]
        stats[_TD_LOSS] += 0.5 * error * error / batch_size
        stats[_Q_VALUE] += values[row] / batch_size
        delta[row, offsets[n_heads]] = error / batch_size
        share = error / (batch_size * n_heads)
        for head in range(n_heads):
            for column in range(offsets[head], offsets[head + 1]):
                delta[row, column] = -share / (offsets[head + 1] - offsets[head])
            delta[row, columns[row, head]] += share

    if batches.starting_actions.shape[2]:
        starting_columns = batches.starting_actions[k, start:stop]
        for row in range(count):
            for head in range(n_heads):
                outputs[row, starting_columns[row, head]] -= float32(MARGIN)  # as good as adding it to the others
        rivals = _best_columns(outputs, offsets, batches.masks[k, start:stop])
        for row in range(count):
            for head in range(n_heads):
                rival, starting = rivals[row, head], starting_columns[row, head]
                stats[_IMITATION_LOSS] += (outputs[row, rival] - outputs[row, starting]) / (batch_size * n_heads)
                if rival != starting:
                    delta[row, rival] += imitation_coef / (batch_size * n_heads)
                    delta[row, starting] -= imitation_coef / (batch_size * n_heads)
    backward(params, sizes, scratch, count, network.grads[task])


@subkernel
def _best_columns(outputs: np.ndarray, offsets: np.ndarray, legal: np.ndarray) -> np.ndarray:
    """(rows, heads): the legal column with the highest advantage. `legal` has no columns if all are."""
    best = np.empty((len(outputs), len(offsets) - 1), np.int64)
    for row in range(len(outputs)):
        for head in range(len(offsets) - 1):
            best[row, head], highest = offsets[head], float32(-np.inf)
            for column in range(offsets[head], offsets[head + 1]):
                if outputs[row, column] > highest and (not legal.shape[1] or legal[row, column]):
                    best[row, head], highest = column, outputs[row, column]
    return best


@subkernel
def _q_values(outputs: np.ndarray, offsets: np.ndarray, columns: np.ndarray) -> np.ndarray:
    values, n_heads = np.empty(len(outputs)), len(offsets) - 1
    for row in range(len(outputs)):
        advantage = 0.0
        for head in range(n_heads):
            total = 0.0
            for column in range(offsets[head], offsets[head + 1]):
                total += outputs[row, column]
            advantage += outputs[row, columns[row, head]] - total / (offsets[head + 1] - offsets[head])
        values[row] = outputs[row, offsets[n_heads]] + advantage / n_heads
    return values
