"""The fused engine: compiled kernels, with the actor and the critic on a thread each."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import scipy.linalg.cython_blas  # noqa: F401 (the kernels' BLAS, loaded now so that its threads can be limited)
from threadpoolctl import threadpool_limits

from offbeat import storage
from offbeat.policies import heads
from offbeat.policies.compiled import aligned_zeros, named_views, parameter_count
from offbeat.policies.inputs import NetworkInputs
from offbeat.policies.kernels import predict
from offbeat.policies.spec import NETWORKS, Network, PolicySpec
from offbeat.ppo.engine import ACTOR_STATS, CRITIC_STATS, Batch, Plan, Stats
from offbeat.ppo.kernels import ActorRows, Net, Objective, fit_actor, fit_critic
from offbeat.storage import Tensors

_PREDICTION_ROWS = 256  # keeps the activations in cache


class FusedEngine:
    def __init__(self, spec: PolicySpec, weights: Tensors, optimiser_state: Tensors | None = None) -> None:
        self._spec = spec
        self._nets = {network: _new_net(spec, network) for network in NETWORKS}
        self._weights = self._views(0)
        self._optimiser_state = {f"steps.{network}": net.steps for network, net in self._nets.items()}
        for row, moment in ((1, "first."), (2, "second.")):
            self._optimiser_state |= storage.with_prefix(moment, self._views(row))
        for name, view in self._weights.items():
            view[...] = weights[name]
        for name, saved in (optimiser_state or {}).items():
            self._optimiser_state[name][...] = saved
        self._critic_thread = ThreadPoolExecutor(1, "offbeat-critic")
        # Products this small lose by being split, and their sums would depend on the core count.
        self._blas_limit = threadpool_limits(1, user_api="blas")

    def embed(self, inputs: NetworkInputs) -> np.ndarray:
        return inputs.features

    def outputs(self, network: Network, embedding: np.ndarray) -> np.ndarray:
        net = self._with_room(network, _PREDICTION_ROWS)
        result = np.empty((len(embedding), net.sizes[-1]), np.float32)
        for first in range(0, len(embedding), _PREDICTION_ROWS):
            inputs, outputs = (
                embedding[first : first + _PREDICTION_ROWS],
                result[first : first + _PREDICTION_ROWS],
            )
            net.acts[: inputs.size] = inputs.ravel()
            start = predict(net.state[0], net.sizes, net.relu, net.acts, len(inputs))
            outputs.ravel()[:] = net.acts[start : start + outputs.size]
        return result

    def update(self, batch: Batch, plan: Plan) -> Stats:
        data = self._actor_rows(batch)
        rows = math.ceil(len(data.features) / plan.minibatches) + 1
        actor, critic = (self._with_room(network, rows) for network in NETWORKS)
        steps = len(plan.order) * plan.minibatches
        actor_stats, critic_stats = np.zeros((steps, len(ACTOR_STATS))), np.zeros((steps, len(CRITIC_STATS)))
        shuffles = (plan.order, plan.minibatches)
        reference_coef = batch.reference.coef if batch.reference else 0.0
        objective = Objective(plan.clip, plan.entropy_coef, reference_coef, plan.max_kl)

        critic_done = self._critic_thread.submit(
            fit_critic,
            critic,
            batch.inputs.features,
            batch.targets,
            plan.value_coef,
            *shuffles,
            *plan.critic,
            critic_stats,
        )
        offsets, picked = self._spec.action.choice_offsets, np.empty(rows, np.int64)
        seen = fit_actor(actor, offsets, data, objective, *shuffles, *plan.actor, picked, actor_stats)
        critic_done.result()
        return Stats(actor_stats[:seen], critic_stats)

    def weights(self) -> Tensors:
        return {name: view.copy(order="K") for name, view in self._weights.items()}

    def optimiser_state(self) -> Tensors:
        return {name: view.copy() for name, view in self._optimiser_state.items()}

    def close(self) -> None:
        self._critic_thread.shutdown()
        self._blas_limit.restore_original_limits()

    def _views(self, row: int) -> Tensors:
        actor, critic = (named_views(net.state[row], self._spec.shapes(name)) for name, net in self._nets.items())
        return actor | critic

    def _with_room(self, network: Network, rows: int) -> Net:
        net, needed = self._nets[network], rows * sum(self._spec.sizes(network))
        if len(net.acts) < needed:
            net = self._nets[network] = net._replace(acts=aligned_zeros(needed), deltas=aligned_zeros(needed))
        return net

    def _actor_rows(self, batch: Batch) -> ActorRows:
        layout, demos = self._spec.action, batch.demonstrations
        features, actions, weights, masks = batch.inputs.features, batch.actions, batch.weights, batch.masks
        if demos is not None:
            features = np.concatenate([features, demos.inputs.features])
            actions, weights = (
                np.concatenate([actions, demos.actions]),
                np.concatenate([weights, demos.weights]),
            )
            if masks is not None or demos.masks is not None:
                masks = np.ones((len(features), layout.options), bool)
                masks[: len(batch.inputs)] = True if batch.masks is None else batch.masks
                masks[len(batch.inputs) :] = True if demos.masks is None else demos.masks
        if batch.reference is None:
            reference = np.empty((0, 0), np.float32), np.empty(0, np.float32)
        else:
            reference = (
                heads.log_softmax(layout, batch.reference.outputs, batch.masks),
                batch.reference.log_std,
            )
        masks = np.empty((0, 0), bool) if masks is None else masks
        return ActorRows(features, actions, weights, masks, batch.logp_train, batch.advantages, *reference)


def _new_net(spec: PolicySpec, network: Network) -> Net:
    count = parameter_count(spec.shapes(network))
    sizes, relu = np.array(spec.sizes(network)), spec.activation == "relu"
    no_room = aligned_zeros(0)
    return Net(aligned_zeros(3, count), np.zeros(1, np.int64), sizes, relu, aligned_zeros(count), no_room, no_room)
