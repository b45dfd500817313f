"""The torch engine: the same losses as the fused one, differentiated by autograd, on any device."""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from offbeat.policies.inputs import NetworkInputs
from offbeat.policies.modules import ActorCritic, Distribution, limit_threads, usable_device
from offbeat.policies.spec import ADAM_BETAS, ADAM_EPSILON, NETWORKS, Network, PolicySpec
from offbeat.policies.trunk import embed_in_batches
from offbeat.ppo.engine import (
    ACTOR_STATS,
    LOG_RATIO_LIMIT,
    Batch,
    Descent,
    Plan,
    Stats,
)
from offbeat.storage import Tensors

_MOMENTS = {"first": "exp_avg", "second": "exp_avg_sq"}


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, clip: float) -> dict[str, Tensor]:
    """For each row: the loss, the k3 estimate of KL(old || live), and whether the ratio left the range."""
    log_ratio = log_ratio.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    ratio = log_ratio.exp()
    return {
        "policy_loss": -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages),
        "kl": log_ratio.expm1() - log_ratio,
        "clip_fraction": ((ratio - 1).abs() > clip).float(),
    }


class TorchEngine:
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
        self._optimisers = {network: self._adam(network, optimiser_state or {}) for network in NETWORKS}
        # The limit also holds for a trunk that acts in this process. The work of convolutions, or of the user's
        # encoder, is far more than their parameters tell.
        self._thread_limit = contextlib.ExitStack()
        if not (spec.preprocessor.image_fields or spec.encoder_width):
            parameters = sum(parameter.numel() for parameter in self._model.parameters())
            self._thread_limit.enter_context(limit_threads(parameters * minibatch_size))

    def embed(self, inputs: NetworkInputs) -> np.ndarray:
        trunk = self._model.actor.trunk
        return inputs.features if trunk is None else embed_in_batches(trunk, inputs, self._device)

    @torch.no_grad()
    def outputs(self, network: Network, embedding: np.ndarray) -> np.ndarray:
        return self._model.get_submodule(network)(self._tensor(embedding)).cpu().numpy()

    @torch.enable_grad()
    def update(self, batch: Batch, plan: Plan) -> Stats:
        actor_rows, critic_rows, has_stopped = [], [], False
        for shuffle, part in itertools.product(plan.order, range(plan.minibatches)):
            inputs, rows = batch.inputs.take(shuffle[_share(part, len(shuffle), plan)])
            with torch.set_grad_enabled(plan.actor.rate > 0):
                embedding = self._model.actor.embed(inputs)
                if not has_stopped:
                    loss, stats = self._actor_loss(embedding, batch, rows, part, plan)
                    has_stopped = bool(stats["kl"] > plan.max_kl)
                    actor_rows.append(stats)
            error = (self._model.critic(embedding)[:, 0] - self._tensor(batch.targets[rows])).square().mean()
            total = plan.value_coef * error
            (total if has_stopped else total + loss).backward()
            if not has_stopped:
                stats["actor_grad_norm"] = self._descend("actor", plan.actor)
            critic_rows.append([error.detach(), self._descend("critic", plan.critic)])
            self._model.zero_grad()
            if has_stopped and self._model.actor.trunk is not None:
                break
        tables = [list(row.values()) for row in actor_rows], critic_rows
        return Stats(*(torch.stack(list(map(torch.stack, rows))).cpu().double().numpy() for rows in tables))

    def weights(self) -> Tensors:
        return self._model.weights()

    def optimiser_state(self) -> Tensors:
        saved: Tensors = {}
        for network, optimiser in self._optimisers.items():
            for name, parameter in self._parameters(network):
                state = optimiser.state[parameter]
                saved |= {f"{ours}.{name}": state[theirs].cpu().numpy().copy() for ours, theirs in _MOMENTS.items()}
            saved[f"steps.{network}"] = np.array([max(int(state["step"]) for state in optimiser.state.values())])
        return saved

    def close(self) -> None:
        self._thread_limit.close()

    def _actor_loss(
        self, embedding: Tensor, batch: Batch, rows: np.ndarray, part: int, plan: Plan
    ) -> tuple[Tensor, dict[str, Tensor]]:
        actor, reference, demos = self._model.actor, batch.reference, batch.demonstrations
        own = self._rows_of(batch, rows)
        live = actor.distribution(embedding, own.get("masks"))
        terms = clipped_surrogate(live.log_prob(own["actions"]) - own["logp_train"], own["advantages"], plan.clip)
        terms["policy_loss"] = terms["policy_loss"] * own["weights"]
        terms["entropy"] = live.entropy()
        if reference:
            outputs, log_std = self._tensor(reference.outputs[rows]), self._tensor(reference.log_std)
            terms["reference_kl"] = Distribution(actor.layout, outputs, log_std, own.get("masks")).kl_to(live)
        if demos and len(units := np.arange(demos.inputs.units)[_share(part, demos.inputs.units, plan)]):
            inputs, rows = demos.inputs.take(units)
            dealt = self._rows_of(demos, rows)
            logp = actor.distribution(actor.embed(inputs), dealt.get("masks")).log_prob(dealt["actions"])
            terms["clone_loss"] = -dealt["weights"] * logp

        stats = dict.fromkeys(ACTOR_STATS, embedding.new_zeros(())) | {name: own.mean() for name, own in terms.items()}
        loss = stats["policy_loss"] - plan.entropy_coef * stats["entropy"] + stats["clone_loss"]
        loss = loss + reference.coef * stats["reference_kl"] if reference else loss
        return loss, {name: value.detach() for name, value in stats.items()}

    def _descend(self, network: Network, descent: Descent) -> Tensor:
        if descent.rate == 0:
            return torch.zeros((), device=self._device)
        optimiser = self._optimisers[network]
        group = optimiser.param_groups[0]
        group["lr"] = descent.rate
        norm = torch.nn.utils.clip_grad_norm_(group["params"], descent.max_grad_norm, foreach=True)
        optimiser.step()
        return norm

    def _adam(self, network: Network, saved: Tensors) -> torch.optim.Adam:
        names, parameters = zip(*self._parameters(network), strict=True)
        optimiser = torch.optim.Adam(
            parameters, betas=ADAM_BETAS, eps=ADAM_EPSILON, fused=self._device.type in ("cpu", "cuda")
        )
        state = {}
        for index, (name, parameter) in enumerate(zip(names, parameters, strict=True)):
            state[index] = {"step": torch.tensor(float(saved[f"steps.{network}"][0]) if saved else 0.0)}
            for ours, theirs in _MOMENTS.items():
                state[index][theirs] = torch.tensor(saved[f"{ours}.{name}"]) if saved else torch.zeros_like(parameter)
        optimiser.load_state_dict({**optimiser.state_dict(), "state": state})
        return optimiser

    def _parameters(self, network: Network) -> Iterator[tuple[str, Tensor]]:
        named = self._model.get_submodule(network).named_parameters(prefix=network)
        return ((name, parameter) for name, parameter in named if parameter.requires_grad)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _rows_of(self, record: object, rows: np.ndarray) -> dict[str, Tensor]:
        return {
            name: self._tensor(value[rows]) for name, value in vars(record).items() if isinstance(value, np.ndarray)
        }


def _share(part: int, rows: int, plan: Plan) -> slice:
    return slice(part * rows // plan.minibatches, (part + 1) * rows // plan.minibatches)
