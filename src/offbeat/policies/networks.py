"""A control policy's networks and action distribution in torch."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from offbeat.cuda.transfers import to_device
from offbeat.envs.layout import Layout
from offbeat.policies.distributions import HALF_LOG_TWO_PI, ILLEGAL_LOGIT
from offbeat.policies.inputs import NetworkInputs
from offbeat.policies.spec import LAYER_NORM_EPSILON, Network, PolicySpec
from offbeat.policies.torch_utils import copy_into, to_numpy
from offbeat.policies.trunk import new_trunk
from offbeat.storage import Tensors

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"tanh": torch.tanh, "relu": torch.relu, "elu": nn.functional.elu}


class MLP(nn.Module):
    """The actor's or the critic's fully connected layers. The last has no activation."""

    def __init__(self, spec: PolicySpec, network: Network) -> None:
        super().__init__()
        # Weights are loaded afterwards. Skipping torch's initialisation leaves the caller's generator alone.
        self.layers = nn.ModuleList(
            nn.utils.skip_init(nn.Linear, n_in, n_out) for n_in, n_out in itertools.pairwise(spec.sizes(network))
        )
        self.activation = _ACTIVATIONS[spec.activation]
        self.has_layer_norm = spec.has_layer_norm
        # An input of 0 gives its weights no gradient, so they stay at 0.
        hides_inputs = network == "actor" and spec.critic_keys
        self.input_mask: Tensor | None
        self.register_buffer(
            "input_mask", torch.tensor(spec.is_actor_input) if hides_inputs else None, persistent=False
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.input_mask is not None:
            x = x * self.input_mask
        for index, layer in enumerate(self.layers):
            if index and self.has_layer_norm:
                x = nn.functional.layer_norm(x, x.shape[-1:], eps=LAYER_NORM_EPSILON)
            x = layer(self.activation(x) if index else x)
        return x


class Distribution:
    """A diagonal Gaussian times independent categoricals. Its densities and divergences are (batch size,)."""

    def __init__(self, layout: Layout, outputs: Tensor, log_std: Tensor, mask: Tensor | None = None) -> None:
        self.mean, logits = outputs.split([layout.n_continuous, layout.width - layout.n_continuous], dim=1)
        self.log_std = log_std
        if mask is not None:
            logits = logits.masked_fill(~mask, ILLEGAL_LOGIT)
        sizes = layout.choice_sizes.tolist()
        self.categorical_logps = [part.log_softmax(dim=1) for part in logits.split(sizes, dim=1)] if sizes else []

    def sample(self, noise: Tensor) -> Tensor:
        """Raw actions, for `noise` of their shape: standard normal for a Gaussian, and uniform for a categorical."""
        n_gaussians = self.mean.shape[1]
        columns = [self.mean + self.log_std.exp() * noise[:, :n_gaussians]]
        for column, logp in enumerate(self.categorical_logps, n_gaussians):
            columns.append((logp.exp().cumsum(dim=1)[:, :-1] <= noise[:, column, None]).sum(dim=1, keepdim=True))
        return torch.cat(columns, dim=1)

    def log_prob(self, raw_actions: Tensor, clipped: Tensor | None = None) -> Tensor:
        """The log-probability of each action.

        Where `clipped` is 1 or -1, the Gaussian's sample is only known to lie above or below the given value, so the
        probability is that of the tail.
        """
        n_gaussians = self.mean.shape[1]
        terms = [
            logp.gather(1, raw_actions[:, column, None].long())[:, 0]
            for column, logp in enumerate(self.categorical_logps, n_gaussians)
        ]
        if n_gaussians:
            z = (raw_actions[:, :n_gaussians] - self.mean) / self.log_std.exp()
            logp = -(0.5 * z.square() + self.log_std + HALF_LOG_TWO_PI)
            if clipped is not None:
                logp = torch.where(clipped == 0, logp, torch.special.log_ndtr(-clipped * z))
            terms.append(logp.sum(dim=1))
        return sum(terms[1:], terms[0])

    def entropy(self) -> Tensor:
        gaussian_part = (self.log_std + 0.5 + HALF_LOG_TWO_PI).sum().expand(len(self.mean))
        return gaussian_part - sum((logp.exp() * logp).sum(dim=1) for logp in self.categorical_logps)

    def kl_to(self, other: "Distribution") -> Tensor:
        """KL(self || other)."""
        second_moment = (2 * self.log_std).exp() + (self.mean - other.mean).square()
        gaussian_kls = other.log_std - self.log_std + 0.5 * second_moment / (2 * other.log_std).exp() - 0.5
        gaussian_part = gaussian_kls.sum(dim=1)
        pairs = zip(self.categorical_logps, other.categorical_logps, strict=True)
        return gaussian_part + sum((logp.exp() * (logp - other_logp)).sum(dim=1) for logp, other_logp in pairs)


class Actor(MLP):
    """The policy network: an MLP, the Gaussians' state-independent log standard deviations, and any trunk."""

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__(spec, "actor")
        self.layout = spec.action
        self.log_std = nn.Parameter(torch.zeros(spec.action.n_continuous))
        # The critic reads the trunk too. It belongs to the actor, so that a frozen actor's actions do not change.
        self.trunk = new_trunk(spec) if spec.has_trunk else None

    def embed(self, inputs: NetworkInputs) -> Tensor:
        device = self.log_std.device
        return to_device(inputs.features, device) if self.trunk is None else self.trunk(inputs, device)

    def distribution(self, embedding: Tensor, mask: Tensor | None = None) -> Distribution:
        return Distribution(self.layout, self(embedding), self.log_std, mask)


class ActorCritic(nn.Module):
    """Both networks. Their parameters have the names and shapes of the policy file's tensors."""

    def __init__(self, spec: PolicySpec, weights: Tensors) -> None:
        super().__init__()
        self.actor, self.critic = Actor(spec), MLP(spec, "critic")
        copy_into(self.state_dict(), weights)

    def weights(self) -> Tensors:
        return to_numpy(self.state_dict(), copy=True)
