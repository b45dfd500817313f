"""The fused engine: PPO's epochs in compiled Numba kernels, with the actor and the critic on a thread each."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import scipy.linalg.cython_blas  # noqa: F401 (the kernels' BLAS, loaded now so that its threads can be limited)
from threadpoolctl import threadpool_limits

from offbeat import storage
from offbeat.policies import distributions
from offbeat.policies.compiled import aligned_zeros, named_views, parameter_count
from offbeat.policies.inputs import NetworkInputs
from offbeat.policies.kernels import predict
from offbeat.policies.spec import Network, PolicySpec
from offbeat.ppo.engine import ACTOR_STATS, CRITIC_STATS, Batch, MinibatchStats, UpdatePlan
from offbeat.ppo.kernels import ActorBatch, ActorObjective, FlatMLP, train_actor, train_critic
from offbeat.storage import Tensors

_FORWARD_BATCH_SIZE = 256  # keeps the activations in cache
_PARAMETERS, _FIRST_MOMENT, _SECOND_MOMENT = range(3)  # the rows of `FlatMLP.state`


class FusedEngine:
    """An `Engine` for plain MLPs on the CPU. It never imports torch."""

    def __init__(self, spec: PolicySpec, weights: Tensors, optimiser_state: Tensors | None = None) -> None:
        self._spec = spec
        self._mlps = {network: _new_mlp(spec, network) for network in spec.networks}

        # These are views of the kernels' flat buffers.
        self._weights = self._named_views(_PARAMETERS)
        self._optimiser_state = {
            **{f"steps.{network}": mlp.adam_steps for network, mlp in self._mlps.items()},
            **storage.with_prefix("first.", self._named_views(_FIRST_MOMENT)),
            **storage.with_prefix("second.", self._named_views(_SECOND_MOMENT)),
        }
        for name, view in self._weights.items():
            view[...] = weights[name]
        for name, values in (optimiser_state or {}).items():
            self._optimiser_state[name][...] = values

        self._critic_thread = ThreadPoolExecutor(1, "offbeat-critic")
        # Products this small are slower when split, and their sums would depend on the number of cores.
        self._blas_limit = threadpool_limits(1, user_api="blas")

    def embed(self, inputs: NetworkInputs) -> np.ndarray:
        return inputs.features

    def outputs(self, network: Network, embedding: np.ndarray) -> np.ndarray:
        mlp = self._reserve(network, _FORWARD_BATCH_SIZE)
        result = np.empty((len(embedding), mlp.sizes[-1]), np.float32)
        for start in range(0, len(embedding), _FORWARD_BATCH_SIZE):
            inputs = embedding[start : start + _FORWARD_BATCH_SIZE]
            outputs = result[start : start + _FORWARD_BATCH_SIZE]
            mlp.activations[: inputs.size] = inputs.ravel()
            offset = predict(mlp.state[_PARAMETERS], mlp.sizes, mlp.relu, mlp.activations, len(inputs))
            outputs.ravel()[:] = mlp.activations[offset : offset + outputs.size]
        return result

    def update(self, batch: Batch, plan: UpdatePlan) -> MinibatchStats:
        actor_batch = self._actor_batch(batch)
        # Transitions and demonstrations are split apart, so both counts may be rounded up.
        max_minibatch_size = math.ceil(len(actor_batch.features) / plan.n_minibatches) + 1
        n_gradient_steps = len(plan.permutations) * plan.n_minibatches
        actor_stats = np.zeros((n_gradient_steps, len(ACTOR_STATS)))
        objective = ActorObjective(
            clip=plan.clip,
            entropy_coef=plan.entropy_coef,
            reference_coef=batch.reference.coef if batch.reference else 0.0,
            max_kl=plan.max_kl,
        )

        critic_future = self._critic_thread.submit(self.update_critic, batch.inputs.features, batch.returns, plan)
        n_evaluated = train_actor(
            mlp=self._reserve("actor", max_minibatch_size),
            offsets=self._spec.action.choice_offsets,
            batch=actor_batch,
            objective=objective,
            permutations=plan.permutations,
            n_minibatches=plan.n_minibatches,
            learning_rate=plan.actor.learning_rate,
            max_grad_norm=plan.actor.max_grad_norm,
            indices=np.empty(max_minibatch_size, np.int64),
            stats=actor_stats,
        )
        return MinibatchStats(actor_stats[:n_evaluated], critic_future.result())

    def update_critic(self, features: np.ndarray, returns: np.ndarray, plan: UpdatePlan) -> np.ndarray:
        """Run the critic's epochs alone, and return each minibatch's `CRITIC_STATS`."""
        stats = np.zeros((len(plan.permutations) * plan.n_minibatches, len(CRITIC_STATS)))
        train_critic(
            mlp=self._reserve("critic", math.ceil(len(features) / plan.n_minibatches)),
            features=features,
            returns=returns,
            value_coef=plan.value_coef,
            permutations=plan.permutations,
            n_minibatches=plan.n_minibatches,
            learning_rate=plan.critic.learning_rate,
            max_grad_norm=plan.critic.max_grad_norm,
            stats=stats,
        )
        return stats

    def shift_values(self, offset: float) -> None:
        self._weights[f"critic.layers.{len(self._spec.hidden)}.bias"] += offset

    def weights(self) -> Tensors:
        return {name: view.copy(order="K") for name, view in self._weights.items()}

    def optimiser_state(self) -> Tensors:
        return {name: view.copy() for name, view in self._optimiser_state.items()}

    def close(self) -> None:
        self._critic_thread.shutdown()
        self._blas_limit.restore_original_limits()

    def _named_views(self, row: int) -> Tensors:
        """One row of both networks' `FlatMLP.state`, by parameter name."""
        views: Tensors = {}
        for network, mlp in self._mlps.items():
            views |= named_views(mlp.state[row], self._spec.shapes(network))
        return views

    def _reserve(self, network: Network, batch_size: int) -> FlatMLP:
        """Return the network, with its scratch buffers grown to hold `batch_size` examples."""
        size = batch_size * sum(self._spec.sizes(network))
        mlp = self._mlps[network]
        if len(mlp.activations) < size:
            mlp = self._mlps[network] = mlp._replace(activations=aligned_zeros(size), deltas=aligned_zeros(size))
        return mlp

    def _actor_batch(self, batch: Batch) -> ActorBatch:
        """Append any demonstrations to the transitions, and put empty arrays for None, which kernels cannot take."""
        layout, demos, batch_size = self._spec.action, batch.demonstrations, len(batch.inputs)
        features, actions = batch.inputs.features, batch.actions
        loss_weights, masks = batch.importance_weights, batch.masks
        if demos is not None:
            features = np.concatenate([features, demos.inputs.features])
            actions = np.concatenate([actions, demos.actions])
            loss_weights = np.concatenate([loss_weights, demos.loss_weights])
            if batch.masks is not None or demos.masks is not None:
                masks = np.empty((len(features), layout.options), bool)
                masks[:batch_size] = True if batch.masks is None else batch.masks
                masks[batch_size:] = True if demos.masks is None else demos.masks

        if self._spec.critic_keys:  # an input of 0 gives its weights no gradient, so they stay at 0
            features = features * self._spec.is_actor_input

        reference, reference_log_std = np.empty((0, 0), np.float32), np.empty(0, np.float32)
        if batch.reference is not None:
            reference = distributions.log_softmax(layout, batch.reference.outputs, batch.masks)
            reference_log_std = batch.reference.log_std

        return ActorBatch(
            features=features,
            actions=actions,
            loss_weights=loss_weights,
            masks=np.empty((0, 0), bool) if masks is None else masks,
            logp_train=batch.logp_train,
            advantages=batch.advantages,
            reference=reference,
            reference_log_std=reference_log_std,
        )


def _new_mlp(spec: PolicySpec, network: Network) -> FlatMLP:
    n_parameters = parameter_count(spec.shapes(network))
    return FlatMLP(
        state=aligned_zeros(3, n_parameters),
        adam_steps=np.zeros(1, np.int64),
        sizes=np.array(spec.sizes(network)),
        relu=spec.activation == "relu",
        grads=aligned_zeros(n_parameters),
        activations=aligned_zeros(0),
        deltas=aligned_zeros(0),
    )
