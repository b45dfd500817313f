"""SAC's gradient steps as a Numba kernel, with hand-derived gradients of the losses in `offbeat.sac.losses`.

Two threads share each step. In the critics' phases each takes one of a pair, and in the actor's, half of the batch.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32

from offbeat.offpolicy.engine import Batches, UpdatePlan
from offbeat.offpolicy.kernels import (
    SOURCE_DIGEST,
    TARGET,
    WEIGHTS,
    adam_step,
    adam_step_on_half,
    backward,
    backward_to_inputs,
    copy_block,
    forward,
    inputs_of,
    outputs_of,
)
from offbeat.offpolicy.team import claim_task, finish_task, half_of
from offbeat.policies.distributions import HALF_LOG_TWO_PI
from offbeat.policies.kernels import ZERO, kernel, subkernel
from offbeat.policies.squashed_gaussian import LOG_STD_CENTRE, LOG_STD_RADIUS, MAX_VALUE
from offbeat.sac.losses import MAX_LOG_TEMPERATURE, MIN_LOG_TEMPERATURE, STATS

_CRITIC_LOSS, _Q_VALUE, _CLIPPED_MASS, _ENTROPY, _TEMPERATURE, _IMITATION_LOSS = range(len(STATS))
_SAMPLE_ACTIONS, _EVALUATE_TARGETS, _STEP_CRITICS, _ACTOR_GRADIENT, _STEP_ACTOR = range(_N_PHASES := 5)
_NOW, _NEXT = range(2)


class Networks(NamedTuple):
    """Each state is (`STATE_ROWS`, parameters). `critics` stacks the reward's two, then any two of the cost."""

    actor: np.ndarray
    actor_sizes: np.ndarray
    critic_columns: np.ndarray
    """The features that the actor does not see."""
    critics: np.ndarray
    critic_sizes: np.ndarray
    log_temperature: np.ndarray


class Workspace(NamedTuple):
    """What the phases of one step pass on to each other. B is the batch size."""

    actor_scratch: np.ndarray
    actor_grads: np.ndarray
    """For each half of the batch."""
    critic_scratch: np.ndarray
    critic_grads: np.ndarray
    """For each task."""
    actions: np.ndarray
    logp: np.ndarray
    """(2, B, dimensions) and (2, B): sampled in the observations, and in the next ones."""
    target_probs: np.ndarray
    target_values: np.ndarray
    """(critics, B, atoms) and (critics, B), of the target networks."""
    values: np.ndarray
    action_grads: np.ndarray
    """(2, B) and (critics, B, dimensions): each task's Q-values, and each critic's part of the actor's gradient."""
    atoms: np.ndarray


class Objective(NamedTuple):
    tau: float
    pessimism: float
    target_entropy: float
    """Of the whole action."""
    actor_every: int


@kernel
def train(
    progress: np.ndarray,
    thread: int,
    networks: Networks,
    work: Workspace,
    objective: Objective,
    batches: Batches,
    plan: UpdatePlan,
    stats: np.ndarray,
    _cache_key: int = SOURCE_DIGEST,
) -> None:
    """Take a gradient step on each batch. `stats` is (batches, 2, `STATS`), and gets each task's share."""
    n_phases = _N_PHASES * len(batches.returns)
    while True:
        phase, task = claim_task(progress, thread, n_phases)
        if phase == n_phases:
            return
        k, stage = divmod(phase, _N_PHASES)
        update = plan.updates_before + k
        steps_actor = update % objective.actor_every == 0

        if stage == _SAMPLE_ACTIONS:
            _sample_actions(networks, work, task, ZERO + _NEXT, batches.next_features[k], batches.next_noise[k])
            if steps_actor:  # last, so that the scratch keeps this pass for the gradient
                _sample_actions(networks, work, task, ZERO + _NOW, batches.features[k], batches.noise[k])
        elif stage == _EVALUATE_TARGETS:
            scratch, features, actions = work.critic_scratch[task], batches.next_features[k], work.actions[_NEXT]
            for critic in range(task, len(networks.critics), 2):
                target, probs, values = (
                    networks.critics[critic, TARGET],
                    work.target_probs[critic],
                    work.target_values[critic],
                )
                _evaluate(target, networks.critic_sizes, scratch, features, actions, work.atoms, probs, values)
        elif stage == _STEP_CRITICS:
            for critic in range(task, len(networks.critics), 2):
                _critic_gradient(networks, work, critic, objective.pessimism, plan, batches, k, stats[k, task])
                state, grads = networks.critics[critic], work.critic_grads[task]
                adam_step(state, ZERO, grads, update + 1, plan.learning_rate, objective.tau)
                if steps_actor:
                    weight = (-plan.cost_multiplier if critic >= 2 else 1.0) / (1 + plan.cost_multiplier)
                    _action_gradient(networks, work, critic, batches.features[k], weight * plan.q_coef)
        elif steps_actor and stage == _ACTOR_GRADIENT:
            starting_actions = batches.starting_actions[k]
            _actor_gradient(networks, work, task, batches.noise[k], starting_actions, plan, stats[k, task])
        elif steps_actor and stage == _STEP_ACTOR:
            step = update // objective.actor_every + 1
            adam_step_on_half(networks.actor, work.actor_grads, task, step, plan.learning_rate, 0.0)
            if task == 0:
                entropy_gap = stats[k, 0, _ENTROPY] + stats[k, 1, _ENTROPY] - objective.target_entropy
                _step_temperature(networks.log_temperature, entropy_gap, step, plan.learning_rate)
        finish_task(progress, phase, task)


@subkernel
def _sample_actions(
    networks: Networks, work: Workspace, task: int, which: int, features: np.ndarray, noise: np.ndarray
) -> None:
    """Fill a task's half of `work.actions[which]` and `work.logp[which]`."""
    start, stop = half_of(len(features), task)
    scratch, sizes, dimensions = work.actor_scratch[task], networks.actor_sizes, noise.shape[1]
    inputs = inputs_of(scratch, sizes, stop - start)
    copy_block(features[start:stop], inputs, ZERO)
    for column in networks.critic_columns:  # an input of 0 gives its weights no gradient, so they stay at 0
        for row in range(stop - start):
            inputs[row, column] = 0
    forward(networks.actor[WEIGHTS], sizes, scratch, stop - start)

    outputs, actions = outputs_of(scratch, sizes, stop - start)[0], work.actions[which]
    for row in range(start, stop):
        logp = 0.0
        for j in range(dimensions):
            log_std = LOG_STD_CENTRE + LOG_STD_RADIUS * _tanh(outputs[row - start, dimensions + j])
            u = outputs[row - start, j] + math.exp(log_std) * noise[row, j]
            # Both tanh(u) and log(1 - tanh(u)^2) follow from this, which cannot overflow.
            decay = math.exp(-2 * abs(u))
            actions[row, j] = math.copysign((1 - decay) / (1 + decay), u)
            log_jacobian = 2 * (math.log(2 / (1 + decay)) - abs(u))
            logp -= 0.5 * noise[row, j] ** 2 + log_std + HALF_LOG_TWO_PI + log_jacobian
        work.logp[which, row] = logp


@subkernel
def _evaluate(
    params: np.ndarray,
    sizes: np.ndarray,
    scratch: np.ndarray,
    features: np.ndarray,
    actions: np.ndarray,
    atoms: np.ndarray,
    probs: np.ndarray,
    values: np.ndarray,
) -> None:
    """Run a critic. Write its `probs` and expected `values`, and leave log-probabilities as its outputs."""
    batch_size = len(features)
    inputs = inputs_of(scratch, sizes, batch_size)
    copy_block(features, inputs, ZERO)
    copy_block(actions, inputs, features.shape[1])
    forward(params, sizes, scratch, batch_size)

    logits = outputs_of(scratch, sizes, batch_size)[0]
    for row in range(batch_size):
        largest = logits[row, 0]
        for j in range(len(atoms)):
            largest = logits[row, j] if logits[row, j] > largest else largest
        for j in range(len(atoms)):
            logits[row, j] -= largest
    _exp_of_negative(logits.reshape(logits.size), probs.reshape(probs.size))
    for row in range(batch_size):
        total = weighted_total = float32(0)
        for j in range(len(atoms)):
            total += probs[row, j]
            weighted_total += probs[row, j] * atoms[j]
        values[row], log_total = weighted_total / total, math.log(total)
        for j in range(len(atoms)):
            probs[row, j] /= total
            logits[row, j] -= log_total


@subkernel
def _critic_gradient(
    networks: Networks,
    work: Workspace,
    critic: int,
    pessimism: float,
    plan: UpdatePlan,
    batches: Batches,
    k: int,
    stats: np.ndarray,
) -> None:
    """The cross-entropy's gradient with respect to the logits is the critic's probabilities less the target's."""
    task, is_of_cost = critic % 2, critic >= 2
    params, sizes, scratch = networks.critics[critic, WEIGHTS], networks.critic_sizes, work.critic_scratch[task]
    atoms, target_probs, values = work.atoms, work.target_probs[critic - task :], work.values[task]
    batch_size, last_atom = len(values), len(atoms) - 1
    log_probs, delta = outputs_of(scratch, sizes, batch_size)
    _evaluate(params, sizes, scratch, batches.features[k], batches.actions[k], atoms, delta, values)

    temperature, spacing = plan.entropy_coef * math.exp(networks.log_temperature[WEIGHTS, 0]), 2 * MAX_VALUE / last_atom
    if is_of_cost:
        temperature = pessimism = 0.0
    loss = clipped_mass = total_value = float32(0)
    for row in range(batch_size):
        discount, is_first_lower = batches.discounts[k, row], work.target_values[0, row] <= work.target_values[1, row]
        first_weight = float32((1 + pessimism) / 2 if is_first_lower else (1 - pessimism) / 2)
        step_return = batches.cost_returns[k, row, 0] if is_of_cost else batches.returns[k, row]
        lowest_return = step_return + discount * (-MAX_VALUE - temperature * work.logp[_NEXT, row])
        lowest_position = float32((lowest_return + MAX_VALUE) / spacing)
        for j in range(len(atoms)):
            mass = first_weight * target_probs[0, row, j] + (float32(1) - first_weight) * target_probs[1, row, j]
            position = lowest_position + discount * float32(j)
            if not 0 <= position <= last_atom:  # a NaN too, which must not become an index
                clipped_mass += mass
                position = float32(last_atom) if position > 0 else float32(0)
            below = np.uint64(min(int(position), last_atom - 1))
            above, mass_above = below + np.uint64(1), mass * (position - float32(below))
            delta[row, below] -= mass - mass_above
            delta[row, above] -= mass_above
            loss -= (mass - mass_above) * log_probs[row, below] + mass_above * log_probs[row, above]
        for j in range(len(atoms)):
            delta[row, j] /= float32(batch_size)
        total_value += values[row]

    backward(params, sizes, scratch, batch_size, work.critic_grads[task])
    if not is_of_cost:
        stats[_CRITIC_LOSS], stats[_Q_VALUE] = loss / (2 * batch_size), total_value / (2 * batch_size)
        stats[_CLIPPED_MASS] = clipped_mass / (2 * batch_size)


@subkernel
def _action_gradient(networks: Networks, work: Workspace, critic: int, features: np.ndarray, q_coef: float) -> None:
    """Fill `work.action_grads[critic]`. A Q-value's gradient with respect to a logit is p * (z - Q)."""
    params, sizes, scratch = networks.critics[critic, WEIGHTS], networks.critic_sizes, work.critic_scratch[critic % 2]
    atoms, values, batch_size = work.atoms, work.values[critic % 2], len(features)
    delta = outputs_of(scratch, sizes, batch_size)[1]
    _evaluate(params, sizes, scratch, features, work.actions[_NOW], atoms, delta, values)
    coef = float32(-q_coef / (2 * batch_size))
    for row in range(batch_size):
        value = values[row]
        for j in range(len(atoms)):
            delta[row, j] *= coef * (atoms[j] - value)
    backward(params, sizes, scratch, batch_size, params[:0])
    backward_to_inputs(params, sizes, scratch, work.action_grads[critic])


@subkernel
def _actor_gradient(
    networks: Networks,
    work: Workspace,
    task: int,
    noise: np.ndarray,
    starting_actions: np.ndarray,
    plan: UpdatePlan,
    stats: np.ndarray,
) -> None:
    """With a = tanh(u) and u = mean + std * noise, log pi has the gradient 2a in u and, besides that, -1 in log std."""
    batch_size, dimensions = noise.shape
    start, stop = half_of(batch_size, task)
    scratch, sizes = work.actor_scratch[task], networks.actor_sizes
    outputs, delta = outputs_of(scratch, sizes, stop - start)
    temperature = plan.entropy_coef * math.exp(networks.log_temperature[WEIGHTS, 0])

    for row in range(start, stop):
        stats[_ENTROPY] -= work.logp[_NOW, row] / batch_size
        for j in range(dimensions):
            action = work.actions[_NOW, row, j]
            action_grad = float(work.action_grads[0, row, j] + work.action_grads[1, row, j])
            if len(work.action_grads) > 2:
                action_grad += work.action_grads[2, row, j] + work.action_grads[3, row, j]
            if starting_actions.shape[1]:
                error = action - starting_actions[row, j]
                action_grad += 2 * plan.imitation_coef * error / batch_size
                stats[_IMITATION_LOSS] += error * error / batch_size
            u_grad = action_grad * (1 - action * action) + 2 * action * temperature / batch_size
            bounded = _tanh(outputs[row - start, dimensions + j])
            std = math.exp(LOG_STD_CENTRE + LOG_STD_RADIUS * bounded)
            log_std_grad = u_grad * std * noise[row, j] - temperature / batch_size
            delta[row - start, j] = u_grad
            delta[row - start, dimensions + j] = log_std_grad * LOG_STD_RADIUS * (1 - bounded * bounded)

    backward(networks.actor[WEIGHTS], sizes, scratch, stop - start, work.actor_grads[task])
    stats[_TEMPERATURE] = temperature / 2


@subkernel
def _step_temperature(state: np.ndarray, grad: float, step: int, learning_rate: float) -> None:
    adam_step(state, ZERO, np.full(1, float32(grad)), step, learning_rate, 0.0)
    state[WEIGHTS, 0] = min(max(state[WEIGHTS, 0], MIN_LOG_TEMPERATURE), MAX_LOG_TEMPERATURE)


@subkernel
def _tanh(x: float) -> float:
    """By way of exp, which libm computes several times faster."""
    decay = math.exp(-2.0 * abs(x))
    return math.copysign((1 - decay) / (1 + decay), x)


@subkernel
def _exp_of_negative(values: np.ndarray, out: np.ndarray) -> None:
    """exp(x) for x <= 0, as the 16th power of a Taylor series, since libm's does not vectorise.

    It stops at exp(-24), which keeps denormals out of the gradients.
    """
    for i in range(len(values)):
        x = (float32(-24) if values[i] < -24 else values[i]) * float32(1 / 16)
        y = (float32(1 / 40320) * x + float32(1 / 5040)) * x + float32(1 / 720)
        y = ((y * x + float32(1 / 120)) * x + float32(1 / 24)) * x + float32(1 / 6)
        y = ((y * x + float32(1 / 2)) * x + float32(1)) * x + float32(1)
        y *= y
        y *= y
        y *= y
        out[i] = y * y
