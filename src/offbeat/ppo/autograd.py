"""The torch engine: the same losses as the fused one, differentiated by autograd, on any device."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from offbeat.policies.modules import ActorCritic, Distribution, usable_device
from offbeat.policies.spec import ADAM_BETAS, ADAM_EPSILON, NETWORKS, Network, PolicySpec
from offbeat.ppo.contract import (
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
        self, spec: PolicySpec, weights: Tensors, optimiser_state: Tensors | None = None, device: str = "cpu"
    ) -> None:
        self._device = usable_device(device)
        self._model = ActorCritic(spec, weights).to(self._device)
        self._optimisers = {network: self._adam(network, optimiser_state or {}) for network in NETWORKS}

    @torch.no_grad()
    def outputs(self, network: Network, features: np.ndarray) -> np.ndarray:
        return self._model.get_submodule(network)(self._tensor(features)).cpu().numpy()

    @torch.enable_grad()
    def update(self, batch: Batch, plan: Plan) -> Stats:
        actor, critic = self._fit_actor(batch, plan), self._fit_critic(batch, plan)
        return Stats(*(torch.stack(list(rows)).cpu().double().numpy() for rows in (actor, critic)))

    def weights(self) -> Tensors:
        return self._model.weights()

    def optimiser_state(self) -> Tensors:
        saved: Tensors = {}
        for network, optimiser in self._optimisers.items():
            for name, parameter in self._parameters(network):
                state = optimiser.state[parameter]
                saved |= {f"{ours}.{name}": state[theirs].cpu().numpy().copy() for ours, theirs in _MOMENTS.items()}
                saved[f"steps.{network}"] = np.array([int(state["step"])])
        return saved

    def close(self) -> None:
        """Nothing outlives this engine."""

    def _fit_actor(self, batch: Batch, plan: Plan) -> Iterator[Tensor]:
        actor, reference, demos = self._model.actor, batch.reference, batch.demonstrations
        own = self._tensors(batch)
        anchor, shown = (self._tensors(record) if record else {} for record in (reference, demos))
        for part, rows in self._minibatches(plan):
            mask = own["masks"][rows] if "masks" in own else None
            live = actor.distribution(own["features"][rows], mask)
            log_ratio = live.log_prob(own["actions"][rows]) - own["logp_train"][rows]
            terms = clipped_surrogate(log_ratio, own["advantages"][rows], plan.clip)
            terms["policy_loss"] = terms["policy_loss"] * own["weights"][rows]
            terms["entropy"] = live.entropy()
            if reference:
                held_to = Distribution(actor.layout, anchor["outputs"][rows], anchor["log_std"], mask)
                terms["reference_kl"] = held_to.kl_to(live)
            if demos:
                dealt = {name: rows[_share(part, len(rows), plan)] for name, rows in shown.items()}
                logp = actor.distribution(dealt["features"], dealt.get("masks")).log_prob(dealt["actions"])
                terms["clone_loss"] = -dealt["weights"] * logp

            stats = dict.fromkeys(ACTOR_STATS, log_ratio.new_zeros(()))
            stats |= {name: term.mean() for name, term in terms.items() if len(term)}
            loss = stats["policy_loss"] - plan.entropy_coef * stats["entropy"] + stats["clone_loss"]
            loss = loss + reference.coef * stats["reference_kl"] if reference else loss
            has_gone_too_far = bool(stats["kl"] > plan.max_kl)
            if not has_gone_too_far:
                stats["actor_grad_norm"] = self._descend("actor", loss, plan.actor)
            yield torch.stack(list(stats.values())).detach()
            if has_gone_too_far:
                return

    def _fit_critic(self, batch: Batch, plan: Plan) -> Iterator[Tensor]:
        features, targets = self._tensor(batch.features), self._tensor(batch.targets)
        for _, rows in self._minibatches(plan):
            error = (self._model.critic(features[rows])[:, 0] - targets[rows]).square().mean()
            yield torch.stack([error.detach(), self._descend("critic", plan.value_coef * error, plan.critic)])

    def _descend(self, network: Network, loss: Tensor, descent: Descent) -> Tensor:
        if descent.rate == 0:
            return loss.new_zeros(())
        optimiser = self._optimisers[network]
        group = optimiser.param_groups[0]
        group["lr"] = descent.rate
        optimiser.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(group["params"], descent.max_grad_norm, foreach=True)
        optimiser.step()
        return norm

    def _minibatches(self, plan: Plan) -> Iterator[tuple[int, Tensor]]:
        for shuffle in self._tensor(plan.order):
            for part in range(plan.minibatches):
                yield part, shuffle[_share(part, len(shuffle), plan)]

    def _adam(self, network: Network, saved: Tensors) -> torch.optim.Adam:
        names, parameters = zip(*self._parameters(network), strict=True)
        optimiser = torch.optim.Adam(parameters, betas=ADAM_BETAS, eps=ADAM_EPSILON, foreach=True)
        state = {}
        for index, (name, parameter) in enumerate(zip(names, parameters, strict=True)):
            state[index] = {"step": torch.tensor(float(saved[f"steps.{network}"][0]) if saved else 0.0)}
            for ours, theirs in _MOMENTS.items():
                state[index][theirs] = torch.tensor(saved[f"{ours}.{name}"]) if saved else torch.zeros_like(parameter)
        optimiser.load_state_dict({**optimiser.state_dict(), "state": state})
        return optimiser

    def _parameters(self, network: Network) -> Iterator[tuple[str, Tensor]]:
        return self._model.get_submodule(network).named_parameters(prefix=network)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _tensors(self, record: object) -> dict[str, Tensor]:
        return {name: self._tensor(value) for name, value in vars(record).items() if isinstance(value, np.ndarray)}


def _share(part: int, rows: int, plan: Plan) -> slice:
    return slice(part * rows // plan.minibatches, (part + 1) * rows // plan.minibatches)
