"""The torch engine: PPO's losses, as `offbeat.ppo.engine` states them, differentiated by autograd on any device."""

import contextlib
import itertools

import numpy as np
import torch
from torch import Tensor

from offbeat.policies.inputs import NetworkInputs
from offbeat.policies.networks import ActorCritic, Distribution
from offbeat.policies.spec import ADAM_BETAS, ADAM_EPSILON, Network, PolicySpec
from offbeat.policies.torch_utils import limit_threads, usable_device
from offbeat.policies.trunk import embed_in_batches
from offbeat.ppo.engine import (
    ACTOR_STATS,
    MAX_LOG_RATIO,
    Batch,
    Demonstrations,
    MinibatchStats,
    OptimiserSettings,
    UpdatePlan,
)
from offbeat.storage import Tensors

# Adam's moments, from their names in a checkpoint to torch's.
_MOMENT_NAMES = {"first": "exp_avg", "second": "exp_avg_sq"}


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, clip: float) -> dict[str, Tensor]:
    """For each transition: PPO's loss, the k3 estimate of KL(old || new), and whether the ratio left the clip range."""
    log_ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    ratio = log_ratio.exp()
    return {
        "policy_loss": -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages),
        "kl": log_ratio.expm1() - log_ratio,
        "clip_fraction": ((ratio - 1).abs() > clip).float(),
    }


class TorchEngine:
    """An `Engine` for any policy: with images, a GRU or the user's encoder too."""

    def __init__(
        self,
        spec: PolicySpec,
        weights: Tensors,
        optimiser_state: Tensors | None = None,
        device: str = "cpu",
        minibatch_size: int = 1,
    ) -> None:
        self._device = usable_device(device)
        self._model = ActorCritic(spec, weights).to(self._device)
        self._optimisers = {network: self._make_adam(network, optimiser_state or {}) for network in spec.networks}

        # The limit also holds for a trunk that acts in this process. Convolutions and the user's encoder are exempt,
        # since they do far more work than their parameter count suggests.
        self._thread_limit = contextlib.ExitStack()
        if not (spec.preprocessor.image_fields or spec.encoder_width):
            n_parameters = sum(parameter.numel() for parameter in self._model.parameters())
            self._thread_limit.enter_context(limit_threads(n_parameters * minibatch_size))

    def embed(self, inputs: NetworkInputs) -> np.ndarray:
        trunk = self._model.actor.trunk
        return inputs.features if trunk is None else embed_in_batches(trunk, inputs, self._device)

    @torch.no_grad()
    def outputs(self, network: Network, embedding: np.ndarray) -> np.ndarray:
        return self._model.get_submodule(network)(self._tensor(embedding)).cpu().numpy()

    @torch.enable_grad()
    def update(self, batch: Batch, plan: UpdatePlan) -> MinibatchStats:
        actor, critic = self._model.actor, self._model.critic
        actor_stats: list[dict[str, Tensor]] = []
        critic_stats: list[dict[str, Tensor]] = []
        has_actor_stopped = False

        for permutation, minibatch in itertools.product(plan.permutations, range(plan.n_minibatches)):
            inputs, indices = batch.inputs.take_sequences(_split_evenly(permutation, minibatch, plan.n_minibatches))
            with torch.set_grad_enabled(plan.actor.learning_rate > 0):
                embedding = actor.embed(inputs)
                if not has_actor_stopped:
                    actor_loss, stats = self._actor_loss(embedding, batch, indices, minibatch, plan)
                    actor_stats.append(stats)
                    has_actor_stopped = bool(stats["kl"] > plan.max_kl)

            value_loss = (critic(embedding)[:, 0] - self._tensor(batch.returns[indices])).square().mean()
            loss = plan.value_coef * value_loss
            if not has_actor_stopped:
                loss = loss + actor_loss
            loss.backward()

            if not has_actor_stopped:
                stats["actor_grad_norm"] = self._step("actor", plan.actor)
            critic_grad_norm = self._step("critic", plan.critic)
            critic_stats.append({"value_loss": value_loss.detach(), "critic_grad_norm": critic_grad_norm})
            self._model.zero_grad()

            if has_actor_stopped and actor.trunk is not None:
                break
        return MinibatchStats(_to_table(actor_stats), _to_table(critic_stats))

    @torch.no_grad()
    def shift_values(self, offset: float) -> None:
        self._model.critic.layers[-1].get_parameter("bias").add_(offset)

    def weights(self) -> Tensors:
        return self._model.weights()

    def optimiser_state(self) -> Tensors:
        saved: Tensors = {}
        for network, optimiser in self._optimisers.items():
            for name, parameter in self._trainable_parameters(network).items():
                for moment, torch_name in _MOMENT_NAMES.items():
                    saved[f"{moment}.{name}"] = optimiser.state[parameter][torch_name].cpu().numpy().copy()
            saved[f"steps.{network}"] = np.array([max(int(state["step"]) for state in optimiser.state.values())])
        return saved

    def close(self) -> None:
        self._thread_limit.close()

    def _actor_loss(
        self, embedding: Tensor, batch: Batch, indices: np.ndarray, minibatch: int, plan: UpdatePlan
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's loss on the transitions at `indices`, and its `ACTOR_STATS`."""
        actor, reference, demos = self._model.actor, batch.reference, batch.demonstrations
        masks = self._masks(batch.masks, indices)
        distribution = actor.distribution(embedding, masks)

        logp = distribution.log_prob(self._tensor(batch.actions[indices]))
        log_ratio = logp - self._tensor(batch.logp_train[indices])
        terms = clipped_surrogate(log_ratio, self._tensor(batch.advantages[indices]), plan.clip)
        terms["policy_loss"] = terms["policy_loss"] * self._tensor(batch.importance_weights[indices])
        terms["entropy"] = distribution.entropy()

        if reference is not None:
            outputs, log_std = self._tensor(reference.outputs[indices]), self._tensor(reference.log_std)
            terms["reference_kl"] = Distribution(actor.layout, outputs, log_std, masks).kl_to(distribution)
        if demos is not None:
            sequences = _split_evenly(np.arange(demos.inputs.n_sequences), minibatch, plan.n_minibatches)
            if len(sequences):
                terms["clone_loss"] = self._cloning_losses(demos, sequences)

        stats = dict.fromkeys(ACTOR_STATS, embedding.new_zeros(()))
        stats |= {name: term.mean() for name, term in terms.items()}
        loss = stats["policy_loss"] - plan.entropy_coef * stats["entropy"] + stats["clone_loss"]
        if reference is not None:
            loss = loss + reference.coef * stats["reference_kl"]
        return loss, {name: value.detach() for name, value in stats.items()}

    def _cloning_losses(self, demos: Demonstrations, sequences: np.ndarray) -> Tensor:
        """The weighted negative log-likelihood of each demonstrated action in `sequences`."""
        actor = self._model.actor
        inputs, indices = demos.inputs.take_sequences(sequences)
        distribution = actor.distribution(actor.embed(inputs), self._masks(demos.masks, indices))
        logp = distribution.log_prob(self._tensor(demos.actions[indices]))
        return -self._tensor(demos.loss_weights[indices]) * logp

    def _step(self, network: Network, settings: OptimiserSettings) -> Tensor:
        """Clip the network's gradient and take an Adam step. Return the norm before clipping."""
        if settings.learning_rate == 0:
            return torch.zeros((), device=self._device)
        optimiser = self._optimisers[network]
        group = optimiser.param_groups[0]
        group["lr"] = settings.learning_rate
        grad_norm = torch.nn.utils.clip_grad_norm_(group["params"], settings.max_grad_norm, foreach=True)
        optimiser.step()
        return grad_norm

    def _make_adam(self, network: Network, saved: Tensors) -> torch.optim.Adam:
        """The network's optimiser, with the `saved` state, or with zeros if that is empty."""
        parameters = self._trainable_parameters(network)
        optimiser = torch.optim.Adam(
            parameters.values(), betas=ADAM_BETAS, eps=ADAM_EPSILON, fused=self._device.type in ("cpu", "cuda")
        )
        steps = float(saved[f"steps.{network}"][0]) if saved else 0.0
        state = {}
        for index, (name, parameter) in enumerate(parameters.items()):
            state[index] = {"step": torch.tensor(steps)}
            for moment, torch_name in _MOMENT_NAMES.items():
                values = torch.tensor(saved[f"{moment}.{name}"]) if saved else torch.zeros_like(parameter)
                state[index][torch_name] = values
        optimiser.load_state_dict({**optimiser.state_dict(), "state": state})
        return optimiser

    def _trainable_parameters(self, network: Network) -> dict[str, Tensor]:
        parameters = self._model.get_submodule(network).named_parameters(prefix=network)
        return {name: parameter for name, parameter in parameters if parameter.requires_grad}

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _masks(self, masks: np.ndarray | None, indices: np.ndarray) -> Tensor | None:
        return None if masks is None else self._tensor(masks[indices])


def _split_evenly(array: np.ndarray, part: int, n_parts: int) -> np.ndarray:
    """One of `n_parts` consecutive parts, whose sizes differ by at most 1."""
    return array[part * len(array) // n_parts : (part + 1) * len(array) // n_parts]


def _to_table(rows: list[dict[str, Tensor]]) -> np.ndarray:
    """Stack scalars on their device, and copy them to the host at once."""
    return torch.stack([torch.stack(list(row.values())) for row in rows]).cpu().double().numpy()
