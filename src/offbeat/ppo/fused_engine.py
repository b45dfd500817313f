"""The fused engine: PPO's epochs in compiled Numba kernels, with the actor and the critic on a thread each."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import scipy.linalg.cython_blas  # noqa: F401 (the kernels' BLAS, loaded now so that its threads can be limited)
from threadpoolctl import threadpool_limits

from offbeat import storage
from offbeat.policies import distributions
from offbeat.policies.actions import raw_bounds
from offbeat.policies.compiled import aligned_zeros, named_views, parameter_count
from offbeat.policies.inputs import NetworkInputs
from offbeat.policies.kernels import ACTIVATIONS, CHUNK_SIZE, predict
from offbeat.policies.spec import Network, PolicySpec
from offbeat.ppo.engine import ACTOR_STATS, CRITIC_STATS, Batch, MinibatchStats, UpdatePlan
from offbeat.ppo.fused_ranks import ActorWork, update_across_ranks
from offbeat.ppo.kernels import ActorBatch, ActorObjective, FlatMLP, train_actor, train_critic
from offbeat.ranks import ALONE, Ranks
from offbeat.storage import Tensors

_PARAMETERS, _FIRST_MOMENT, _SECOND_MOMENT = range(3)  # the rows of `FlatMLP.state`


class FusedEngine:
    """An `Engine` for plain MLPs on the CPU. It never imports torch."""

    def __init__(
        self, spec: PolicySpec, weights: Tensors, optimiser_state: Tensors | None = None, ranks: Ranks = ALONE
    ) -> None:
        self._spec, self._ranks, self._bounds = spec, ranks, raw_bounds(spec.action)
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
        """Each thread takes half of a large batch."""
        mlp = self._mlps[network]
        result = np.empty((len(embedding), mlp.sizes[-1]), np.float32)
        run = partial(predict, mlp.state[_PARAMETERS], mlp.sizes, mlp.activation)
        embedding, half = np.ascontiguousarray(embedding, np.float32), len(embedding) // (2 * CHUNK_SIZE) * CHUNK_SIZE
        first_half = self._critic_thread.submit(run, mlp.deltas, embedding[:half], result[:half]) if half else None
        run(mlp.activations, embedding[half:], result[half:])
        if first_half is not None:
            first_half.result()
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
            bound_coef=plan.bound_coef,
            bounds=self._bounds,
            max_kl=plan.max_kl,
            desired_kl=plan.desired_kl,
        )
        actor = ActorWork(self._mlps["actor"], self._spec.action.choice_offsets, actor_batch, objective)
        if self._ranks.count > 1:
            critic = self._mlps["critic"]
            return update_across_ranks(actor, critic, batch.inputs.features, batch.returns, plan, self._ranks)

        critic_future = self._critic_thread.submit(self.update_critic, batch.inputs.features, batch.returns, plan)
        n_evaluated = train_actor(
            *actor,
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
        mlp = self._mlps["critic"]
        if self._ranks.count > 1:
            return update_across_ranks(None, mlp, features, returns, plan, self._ranks).critic
        stats = np.zeros((len(plan.permutations) * plan.n_minibatches, len(CRITIC_STATS)))
        train_critic(
            mlp=mlp,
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
        activation=ACTIVATIONS.index(spec.activation),
        grads=aligned_zeros(n_parameters),
        chunk_grads=aligned_zeros(n_parameters),
        activations=aligned_zeros(CHUNK_SIZE * sum(spec.sizes(network))),
        deltas=aligned_zeros(CHUNK_SIZE * sum(spec.sizes(network))),
    )
