"""The RSSM's two loops over time on NumPy arrays: observing replayed sequences, with gradients, and imagining."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offbeat.dreamer.actor_critic import MIN_STD, Actor
from offbeat.dreamer.fused import kernels
from offbeat.dreamer.fused.layers import Layers
from offbeat.dreamer.maths import standard_normal
from offbeat.dreamer.spec import BLOCKS, UNIMIX, AgentSpec
from offbeat.dreamer.world_model import RSSM, MaskHead

Array = np.ndarray
StepBackward = Callable[[Array], tuple[Array, Array]]
"""From the delta of the next h to those of the previous h and z."""
SequenceBackward = Callable[[Array, Array], Array]
"""From the deltas of the model states and of the posteriors to that of the embeddings."""


class FusedRSSM:
    """Mirrors `RSSM`. A method with a gradient also returns a function for its backward pass."""

    def __init__(self, spec: AgentSpec, rssm: RSSM, layers: Layers) -> None:
        self._spec, self._layers = spec, layers
        self._readers = [layers.chain(*reader) for reader in (rssm.read_h, rssm.read_z, rssm.read_action)]
        self._from_own, self._from_inputs = layers.chain(rssm.from_own), layers.chain(rssm.from_inputs)
        self._gates = layers.chain(rssm.activation, rssm.gates)
        self._prior = layers.chain(*rssm.prior_layers, rssm.prior_latent.linear)
        self._posterior = layers.chain(*rssm.posterior_layers, rssm.posterior_latent.linear)

    def observe(
        self, embeddings: Array, h: Array, z: Array, actions: Array, is_first: Array, noise: Array
    ) -> tuple[Array, Array, SequenceBackward]:
        """`RSSM.observe` for each of (T, B) steps. Returns the model states and the posteriors' probabilities."""
        size = self._spec.size
        not_first = (~is_first[..., None]).astype(np.float32)
        states = np.empty((*is_first.shape, size.state), np.float32)
        posteriors = np.empty((*is_first.shape, size.categoricals, size.classes), np.float32)
        steps = []
        for t, keep in enumerate(not_first):
            h, step_backward = self._recurrent_step(h * keep, z * keep, actions[t] * keep)
            activations = self._posterior.forward(np.concatenate([h, embeddings[t]], axis=1))
            z = self._sample_latent(activations[-1], noise[t], posteriors[t])
            np.concatenate([h, z], axis=1, out=states[t])
            steps.append((step_backward, activations))

        def backward(state_deltas: Array, posterior_deltas: Array) -> Array:
            embedding_deltas = np.empty_like(embeddings)
            h_delta: Any = 0
            z_delta: Any = 0
            for t, (step_backward, activations) in reversed(list(enumerate(steps))):
                # Straight through: the sample's gradient goes to its probabilities.
                probs_delta = state_deltas[t, :, size.recurrent :] + z_delta + posterior_deltas[t].reshape(z.shape)
                logits_delta = np.empty_like(probs_delta)
                by_class = (array.reshape(-1, size.classes) for array in (posteriors[t], probs_delta, logits_delta))
                kernels.softmax_backward(next(by_class), UNIMIX, *by_class)
                input_delta = self._posterior.backward(activations, logits_delta)
                embedding_deltas[t] = input_delta[:, size.recurrent :]
                h_delta = state_deltas[t, :, : size.recurrent] + h_delta + input_delta[:, : size.recurrent]
                h_delta, z_delta = (delta * not_first[t] for delta in step_backward(h_delta))
            return embedding_deltas

        return states, posteriors, backward

    def imagine(
        self, actor: Actor, mask_head: MaskHead | None, start_states: Array, noise: Tensor
    ) -> tuple[Array, Array, Array | None]:
        """The states, raw actions and action masks of an `ImaginedTrajectory`."""
        size, layout = self._spec.size, self._spec.action
        widths = [size.categoricals, layout.n_continuous, len(layout.choice_sizes)]
        latent, gaussian, choice, mask = noise.split([*widths, noise.shape[-1] - sum(widths)], dim=-1)
        latent_noise, gaussian_noise = latent.contiguous().numpy(), standard_normal(gaussian).numpy()
        choice_noise, mask_thresholds = choice.mT.contiguous().numpy(), mask.logit(eps=1e-7).numpy()

        horizon, rollouts = noise.shape[:2]
        states = np.empty((horizon + 1, rollouts, size.state), np.float32)
        actions = np.empty((horizon, rollouts, self._spec.raw_action_width), np.float32)
        masks = None if mask_head is None else np.empty(mask.shape, bool)
        priors = np.empty((rollouts, size.latent), np.float32)
        policy, mask_logits = (
            self._layers.chain(*actor.layers),
            self._layers.chain(*mask_head.layers if mask_head else ()),
        )

        states[0] = start_states
        h, z = map(np.ascontiguousarray, np.split(start_states, [size.recurrent], axis=1))
        for t in range(horizon):
            if masks is not None:
                masks[t] = self._legal_actions(mask_logits.forward(states[t])[-1] - mask_thresholds[t])
            outputs, legal = policy.forward(states[t])[-1], None if masks is None else masks[t]
            encoded = self._sample_actions(outputs, legal, gaussian_noise[t], choice_noise[t], actions[t])
            h, _ = self._recurrent_step(h, z, encoded)
            z = self._sample_latent(self._prior.forward(h)[-1], latent_noise[t], priors)
            np.concatenate([h, z], axis=1, out=states[t + 1])
        return states, actions, masks

    def choose_actions(self, actor: Actor, states: Array, mask: Array | None, noise: Tensor) -> Array:
        """Raw actions, from (N, raw action) uniform `noise`."""
        actions, n = np.empty(noise.shape, np.float32), self._spec.action.n_continuous
        outputs = self._layers.chain(*actor.layers).forward(states)[-1]
        self._sample_actions(
            outputs, mask, standard_normal(noise[:, :n]).numpy(), noise.numpy()[:, n:].T.copy(), actions
        )
        return actions

    def _recurrent_step(self, h: Array, z: Array, action: Array) -> tuple[Array, StepBackward]:
        read = [reader.forward(x) for reader, x in zip(self._readers, (h, z, action), strict=True)]
        from_inputs = self._from_inputs.forward(np.concatenate([activations[-1] for activations in read], axis=1))
        from_own = self._from_own.forward(h)
        gating = self._gates.forward(from_own[-1] + from_inputs[-1])
        # Each block has its three gates side by side, and the kernel takes each gate whole.
        gates = gating[-1].reshape(len(h) * BLOCKS, 3, -1).swapaxes(0, 1).reshape(3, -1)
        next_h = np.empty_like(h)
        kernels.gru(gates, h.ravel(), next_h.ravel())

        def backward(delta: Array) -> tuple[Array, Array]:
            deltas = np.empty((4, h.size), np.float32)
            kernels.gru_backward(gates, h.ravel(), delta.ravel(), deltas)
            gate_deltas = deltas[:3].reshape(3, len(h) * BLOCKS, -1).swapaxes(0, 1).reshape(len(h), -1)
            hidden_delta = self._gates.backward(gating, gate_deltas)
            input_delta = self._from_inputs.backward(from_inputs, hidden_delta)
            read_deltas = np.ascontiguousarray(input_delta.reshape(len(h), 3, -1).swapaxes(0, 1))
            h_delta, z_delta = (self._readers[i].backward(read[i], read_deltas[i]) for i in range(2))
            self._readers[2].backward(read[2], read_deltas[2], to_input=False)
            return h_delta + deltas[3].reshape(h.shape) + self._from_own.backward(from_own, hidden_delta), z_delta

        return next_h, backward

    def _sample_latent(self, logits: Array, noise: Array, probs: Array) -> Array:
        """The flattened one-hot z. Its probabilities are written to `probs`."""
        z, classes = np.empty_like(logits), self._spec.size.classes
        kernels.softmax(logits.reshape(-1, classes), UNIMIX, probs.reshape(-1, classes))
        kernels.sample_one_hot(probs.reshape(-1, classes), noise.ravel(), z.reshape(-1, classes))
        return z

    def _legal_actions(self, margins: Array) -> Array:
        """As `MaskHead.sample`: the options with a positive margin, and the largest of each discrete dimension."""
        layout = self._spec.action
        largest = np.maximum.reduceat(margins, layout.choice_offsets[:-1] - layout.n_continuous, axis=1)
        return np.asarray((margins > 0) | (margins == largest.repeat(layout.choice_sizes, axis=1)))

    def _sample_actions(
        self, outputs: Array, mask: Array | None, gaussian_noise: Array, choice_noise: Array, raw_actions: Array
    ) -> Array:
        """Sample from the actor's `outputs` into `raw_actions`, as `Actor` would, and return the encoded actions."""
        layout = self._spec.action
        n, encoded = layout.n_continuous, np.empty((len(outputs), layout.width), np.float32)
        if n:
            sigmoid = 0.5 + 0.5 * np.tanh(0.5 * outputs[:, n : 2 * n] + 1)
            raw_actions[:, :n] = np.tanh(outputs[:, :n]) + (MIN_STD + (1 - MIN_STD) * sigmoid) * gaussian_noise
            encoded[:, :n] = raw_actions[:, :n].clip(-1, 1)
        for i, (first, last) in enumerate(zip(layout.choice_offsets, layout.choice_offsets[1:], strict=False)):
            logits = outputs[:, n + first : n + last].copy()
            probs, one_hot = np.empty_like(logits), np.empty_like(logits)
            if mask is None:
                kernels.softmax(logits, UNIMIX, probs)
            else:
                legal = mask[:, first - n : last - n]
                kernels.softmax(np.where(legal, logits, np.float32(-np.inf)), 0.0, probs)
                probs[...] = legal * ((1 - UNIMIX) * probs + UNIMIX / legal.sum(axis=1, keepdims=True))
            kernels.sample_one_hot(probs, choice_noise[i], one_hot)
            encoded[:, first:last], raw_actions[:, n + i] = one_hot, one_hot.argmax(axis=1)
        return encoded


class ObserveFunction(torch.autograd.Function):
    """`FusedRSSM.observe` as one node of autograd's graph."""

    @staticmethod
    def forward(ctx: Any, rssm: FusedRSSM, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        states, posteriors, ctx.run_backward = rssm.observe(*(x.detach().contiguous().numpy() for x in inputs))
        return torch.from_numpy(states), torch.from_numpy(posteriors)

    @staticmethod
    def backward(ctx: Any, *deltas: Tensor) -> tuple[Tensor | None, ...]:
        embedding_deltas = ctx.run_backward(*(delta.numpy() for delta in deltas))
        return None, torch.from_numpy(embedding_deltas), *[None] * 5
