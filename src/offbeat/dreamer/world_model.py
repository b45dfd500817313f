"""DreamerV3's world model: the encoder, the RSSM, the decoder, and the reward and continue predictors.

A model state is the recurrent state `h`, (N, recurrent), followed by the stochastic latent `z`, whose one-hot
variables are flattened to (N, latent).
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from offbeat.cuda.transfers import to_device
from offbeat.dreamer.layers import (
    BlockLinear,
    CategoricalLatent,
    Convolution,
    NormSiLU,
    TwoHot,
    UpsamplingConvolution,
    channels_first,
    channels_last,
    linear,
    mlp,
    mlp_head,
)
from offbeat.dreamer.maths import categorical_kl, one_hot, symlog
from offbeat.dreamer.preprocessing import ObsArrays, ObsPreprocessor, ObsScaling
from offbeat.dreamer.spec import BLOCKS, UNIMIX, AgentSpec, ModelSize
from offbeat.exploration.bonus import disagreement_columns

LOSS_WEIGHTS = {
    "reconstruction_loss": 1.0,
    "dynamics_loss": 1.0,
    "representation_loss": 0.1,
    "reward_loss": 1.0,
    "continue_loss": 1.0,
}
_MIN_RESOLUTION = 4
_CHANNEL_MULTIPLIERS = (2, 3, 4, 4)


class ObsTensors(NamedTuple):
    """N preprocessed observations on the device, with the fields of `ObsArrays`."""

    vector: Tensor
    discrete: Tensor
    image: Tensor

    @staticmethod
    def from_arrays(arrays: ObsArrays, device: torch.device) -> "ObsTensors":
        return ObsTensors(*to_device(arrays, device))


def _channel_counts(preprocessor: ObsPreprocessor, size: ModelSize) -> list[int]:
    """The number of channels at each resolution, from the image's down to 4x4."""
    stages = round(math.log2(preprocessor.resolution / _MIN_RESOLUTION))
    return [preprocessor.channels, *(multiplier * size.channels for multiplier in _CHANNEL_MULTIPLIERS[:stages])]


class Encoder(nn.Module):
    """Embeds observations as (N, width): an MLP reads the vector and discrete parts, and a CNN reads the image."""

    def __init__(self, preprocessor: ObsPreprocessor, size: ModelSize) -> None:
        super().__init__()
        self._discrete_sizes = preprocessor.discrete_sizes
        self.scaling = ObsScaling.identity(preprocessor.vector_width)
        """The units that these weights were trained in. Callers pass it to `ObsPreprocessor.model_inputs`."""

        mlp_inputs = preprocessor.vector_width + sum(preprocessor.discrete_sizes)
        self.vector = mlp(mlp_inputs, size.hidden, depth=3) if mlp_inputs else None

        channels = _channel_counts(preprocessor, size) if preprocessor.has_images else [0]
        self.convolutions = nn.ModuleList(Convolution(*pair) for pair in itertools.pairwise(channels))
        self.activations = nn.ModuleList(map(NormSiLU, channels[1:]))
        self.width = (size.hidden if mlp_inputs else 0) + _MIN_RESOLUTION**2 * channels[-1]

    def forward(self, obs: ObsTensors) -> Tensor:
        embeddings = []
        if self.vector is not None:
            one_hots = [one_hot(obs.discrete[:, i], size) for i, size in enumerate(self._discrete_sizes)]
            embeddings.append(self.vector(torch.cat([symlog(obs.vector), *one_hots], dim=1)))
        if self.convolutions:
            x = obs.image / 255 - 0.5
            for convolution, activation in zip(self.convolutions, self.activations, strict=True):
                pooled = nn.functional.max_pool2d(channels_first(convolution(x)), 2)
                x = activation(channels_last(pooled))
            embeddings.append(x.flatten(1))
        return torch.cat(embeddings, dim=1)


class RSSM(nn.Module):
    """The recurrent state-space model. Its actions are encoded by `Actor.encode`.

    Sequence model:      h[t] = f(h[t - 1], z[t - 1], a[t - 1])
    Prior (dynamics):    z[t] ~ p(z[t] | h[t])
    Posterior:           z[t] ~ q(z[t] | h[t], embedding[t])

    `noise` is (N, categoricals) uniform numbers to sample z with. Where it is None, z is the mode.
    """

    def __init__(self, size: ModelSize, action_width: int, embedding_width: int) -> None:
        super().__init__()
        recurrent, hidden = size.recurrent, size.hidden
        self.read_h = mlp(recurrent, hidden, depth=1)
        self.read_z = mlp(size.latent, hidden, depth=1)
        self.read_action = mlp(action_width, hidden, depth=1)

        # Each block reads its part of h and all three inputs. The inputs are shared, so they take one dense product.
        fan_in = recurrent + BLOCKS * 3 * hidden
        self.from_own = BlockLinear(recurrent, recurrent, BLOCKS, fan_in=fan_in, bias=False)
        self.from_inputs = linear(3 * hidden, recurrent, fan_in=fan_in)
        self.activation = NormSiLU(recurrent)
        self.gates = BlockLinear(recurrent, 3 * recurrent, BLOCKS)

        self.prior_layers = mlp(recurrent, hidden, depth=2)
        self.posterior_layers = mlp(recurrent + embedding_width, hidden, depth=1)
        self.prior_latent = CategoricalLatent(hidden, size.categoricals, size.classes, UNIMIX)
        self.posterior_latent = CategoricalLatent(hidden, size.categoricals, size.classes, UNIMIX)

    def recurrent_step(self, h: Tensor, z: Tensor, action: Tensor) -> Tensor:
        """The sequence model, a GRU with block-diagonal weights. Returns the next h."""
        inputs = torch.cat([self.read_h(h), self.read_z(z), self.read_action(action)], dim=1)
        hidden = self.activation(self.from_own(h).flatten(1) + self.from_inputs(inputs))

        reset, candidate, update = self.gates(hidden).chunk(3, dim=2)
        update = (update - 1).sigmoid()
        candidate = (reset.sigmoid() * candidate).tanh()
        next_h = update * candidate + (1 - update) * h.view(update.shape)
        return next_h.flatten(1).float()

    def prior(self, h: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """Predict z without the observation. Returns z and its (N, categoricals, classes) probabilities."""
        z, probs = self.prior_latent(self.prior_layers(h), deterministic=noise is None, noise=noise)
        return z.flatten(-2).float(), probs

    def observe(
        self, h: Tensor, z: Tensor, action: Tensor, embedding: Tensor, is_first: Tensor, noise: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Take one step with an observation. Returns the next h, the next z, and the posterior's probabilities.

        At the first step of an episode, the previous state and action are replaced by zeros.
        """
        not_first = (~is_first[:, None]).float()
        h = self.recurrent_step(h * not_first, z * not_first, action * not_first)
        features = self.posterior_layers(torch.cat([h, embedding], dim=1))
        z, probs = self.posterior_latent(features, deterministic=noise is None, noise=noise)
        return h, z.flatten(-2).float(), probs


class ImageDecoder(nn.Module):
    """Reconstructs (N, resolution, resolution, channels) images, from 0 to 1, from model states."""

    def __init__(self, preprocessor: ObsPreprocessor, size: ModelSize) -> None:
        super().__init__()
        self._recurrent = size.recurrent
        channels = _channel_counts(preprocessor, size)[::-1]
        grid_width = _MIN_RESOLUTION**2 * channels[0]
        self.from_h = BlockLinear(size.recurrent, grid_width, BLOCKS)
        self.from_z = mlp_head(size.latent, 2 * size.hidden, grid_width, depth=1)
        self.activations = nn.ModuleList(map(NormSiLU, channels[:-1]))
        self.convolutions = nn.ModuleList(UpsamplingConvolution(*pair) for pair in itertools.pairwise(channels))

    def forward(self, states: Tensor) -> Tensor:
        grid = (len(states), _MIN_RESOLUTION, _MIN_RESOLUTION, -1)
        # Each block of h fills some of the channels, at every position.
        x = self.from_h(states[:, : self._recurrent]).transpose(1, 2).reshape(grid)
        x = x + self.from_z(states[:, self._recurrent :]).reshape(grid)
        for activation, convolution in zip(self.activations, self.convolutions, strict=True):
            x = convolution(activation(x))
        return x.float().sigmoid()


class Decoder(nn.Module):
    """Reconstructs observations from model states."""

    def __init__(self, preprocessor: ObsPreprocessor, size: ModelSize) -> None:
        super().__init__()
        self._output_widths = [preprocessor.vector_width, *preprocessor.discrete_sizes]
        mlp_outputs = sum(self._output_widths)
        self.vector = mlp_head(size.state, size.hidden, mlp_outputs, depth=3) if mlp_outputs else None
        self.image = ImageDecoder(preprocessor, size) if preprocessor.has_images else None

    def vector_and_logits(self, states: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The vector part, in symlog units, and the logits of each discrete part."""
        if self.vector is None:
            return states[:, :0], []
        vector, *logits = self.vector(states).float().split(self._output_widths, dim=1)
        return vector, logits

    def loss(self, states: Tensor, obs: ObsTensors, vector_weight: float) -> Tensor:
        """(N,) reconstruction losses: the summed squared errors and cross-entropies of each observation."""
        vector, discrete_logits = self.vector_and_logits(states)
        loss = vector_weight * (vector - symlog(obs.vector)).square().sum(dim=1)
        for i, logits in enumerate(discrete_logits):
            loss = loss + nn.functional.cross_entropy(logits, obs.discrete[:, i], reduction="none")
        if self.image is not None:
            loss = loss + (self.image(states) - obs.image / 255).square().sum(dim=(1, 2, 3))
        return loss


class WorldModel(nn.Module):
    """Learns to predict observations, rewards and episode ends, so that the actor can train in its imagination."""

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__()
        size = spec.size
        self._recurrent = size.recurrent
        self.encoder = Encoder(spec.preprocessor, size)
        self.rssm = RSSM(size, spec.action.width, self.encoder.width)
        self.decoder = Decoder(spec.preprocessor, size)
        self.reward = mlp_head(size.state, size.hidden, size.bins, depth=1, output_scale=0.0)
        self.continues = mlp_head(size.state, size.hidden, 1, depth=1)
        self.two_hot = TwoHot(size.bins)

    def split_state(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Model states as `(h, z)`."""
        return states[..., : self._recurrent], states[..., self._recurrent :]

    def predict_rewards(self, states: Tensor) -> Tensor:
        """The expected reward for arriving at each state."""
        return self.two_hot.mean(self.reward(states))

    def predict_discounts(self, states: Tensor) -> Tensor:
        """Gamma times the probability that the episode continues from each state."""
        return self.continues(states)[..., 0].float().sigmoid()

    def losses(
        self,
        states: Tensor,
        posterior: Tensor,
        *,
        obs: ObsTensors,
        rewards: Tensor,
        discounts: Tensor,
        vector_weight: float,
        free_nats: float,
        detach_reward_head: bool,
    ) -> dict[str, Tensor]:
        """The terms of `LOSS_WEIGHTS`, and two diagnostics, for each of N replayed steps. With sg as stop-gradient:

        dynamics_loss       = max(free_nats, KL(sg(posterior) || prior))
        representation_loss = max(free_nats, KL(posterior || sg(prior)))

        With `detach_reward_head`, rewards train their predictor but not the states that it reads.
        """
        h, _ = self.split_state(states)
        _, prior = self.rssm.prior(h, None)
        kl = categorical_kl(posterior.detach(), prior)
        continue_logits = self.continues(states)[:, 0].float()
        reward_inputs = states.detach() if detach_reward_head else states
        return {
            "reconstruction_loss": self.decoder.loss(states, obs, vector_weight),
            "dynamics_loss": kl.clamp(min=free_nats),
            "representation_loss": categorical_kl(posterior, prior.detach()).clamp(min=free_nats),
            "reward_loss": self.two_hot.loss(self.reward(reward_inputs), rewards[:, None]),
            "continue_loss": _binary_cross_entropy(continue_logits, discounts),
            "latent_kl": kl.detach(),
            "latent_entropy": -torch.xlogy(posterior, posterior).sum(dim=(1, 2)).detach(),
        }


class MaskHead(nn.Module):
    """Predicts from a model state which discrete actions are legal, so that imagined rollouts have action masks too."""

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__()
        self._discrete_sizes = spec.action.choice_sizes.tolist()
        self.layers = mlp_head(spec.size.state, spec.size.hidden, spec.action.options, depth=1, output_scale=0.0)

    def loss(self, states: Tensor, masks: Tensor) -> Tensor:
        """Each step's cross-entropy, summed over its mask. An all-false mask means unknown, and has a loss of 0."""
        cross_entropy = _binary_cross_entropy(self.layers(states).float(), masks.float())
        return cross_entropy.sum(dim=-1) * masks.any(dim=-1)

    def sample(self, states: Tensor, noise: Tensor) -> Tensor:
        """Draw masks with uniform `noise` of their shape. Every discrete dimension keeps at least one legal action.

        They are sampled rather than thresholded, so that the actor also learns about actions that are seldom legal.
        """
        margins = self.layers(states).float() - noise.logit(eps=1e-7)
        masks = []
        for margin in margins.split(self._discrete_sizes, dim=-1):
            is_largest = margin == margin.amax(dim=-1, keepdim=True)
            masks.append((margin > 0) | is_largest)
        return torch.cat(masks, dim=-1)


class BonusHead(nn.Module):
    """Predicts from a model state how much the ensemble over states disagrees about each discrete option there."""

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__()
        self._layout, self._columns = spec.action, disagreement_columns(spec.action)
        self.layers = mlp_head(spec.size.state, spec.size.hidden, self._columns, depth=2, output_scale=0.0)

    def loss(self, states: Tensor, disagreement: Tensor) -> Tensor:
        """Each step's cross-entropy to its (..., columns) disagreement, which is from 0 to 1."""
        return _binary_cross_entropy(self.layers(states).float(), disagreement).mean(dim=-1)

    def forward(self, states: Tensor, encoded_actions: Tensor) -> Tensor:
        """The disagreement about each action, as `StateEnsemble.of_actions` would give it."""
        disagreement = self.layers(states).float().sigmoid()
        if self._columns == 1:
            return disagreement[..., 0]
        taken = encoded_actions[..., self._layout.n_continuous :]
        return (disagreement * taken).sum(dim=-1) / len(self._layout.choice_sizes)


def _binary_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
