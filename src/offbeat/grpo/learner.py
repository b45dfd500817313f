"""GRPO's update: from a batch of completions and their rewards to optimiser steps. It touches no file.

A token has up to four log-probabilities:

    logp_sampler     reported by the rollout engine that sampled it
    logp_train       the trainer's, before the batch's first update (TRL's old_per_token_logps)
    logp             the trainer's now, with a gradient
    logp_reference   the starting model's, for the KL penalty
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from offbeat import storage
from offbeat.errors import RunError
from offbeat.grpo import objective
from offbeat.grpo.config import GRPOConfig
from offbeat.language.causal_lm import TokenIds
from offbeat.language.checks import make_checked_causal_lm
from offbeat.language.generation import Completion, SamplingParams
from offbeat.language.logprobs import TokenLogprobs, compute_logprobs
from offbeat.language.models import LanguageModel
from offbeat.mismatch.weights import importance_weights
from offbeat.policies.torch_utils import (
    adam_state,
    copy_into,
    restore_adam,
    sum_gradients,
    swapped_parameters,
    to_numpy,
)
from offbeat.ranks import ALONE, Ranks
from offbeat.storage import Tensors
from offbeat.training.followers import check_same_weights


@dataclass(frozen=True)
class Batch:
    """A rollout. Each field has an entry for each completion, and a group's entries are consecutive."""

    prompts: Sequence[TokenIds]
    completions: Sequence[Completion]
    rewards: np.ndarray


@dataclass
class _Microbatch:
    """The completions of one forward pass. The batch's first update fills in the rest, and later updates reuse it."""

    indices: np.ndarray
    """Into the batch."""
    prompts: list[TokenIds]
    completions: list[Completion]
    advantages: np.ndarray
    loss_weights: np.ndarray
    needs_gradient: bool

    logp_train: Tensor | None = None
    logp_reference: Tensor | None = None
    entropy_sum: float = 0.0


class Learner:
    """Trains `model` in place. Its weights as given are the KL's reference. `saved` is an earlier `state()`."""

    def __init__(
        self, config: GRPOConfig, model: LanguageModel, saved: Tensors | None = None, ranks: Ranks = ALONE
    ) -> None:
        self._config, self._ranks = config, ranks
        self._causal_lm = make_checked_causal_lm(model)
        self.sampling = SamplingParams(config.temperature, config.top_k, config.top_p)
        self._parameters = model.trainable_parameters()
        self._optimiser = torch.optim.Adam(self._parameters.values(), config.learning_rate, fused=True)

        self._reference_weights: dict[str, Tensor] = {}
        if config.kl_coef:
            self._reference_weights = {name: weights.detach().clone() for name, weights in self._parameters.items()}

        if saved:
            copy_into(self._parameters, storage.without_prefix("weights.", saved))
            copy_into(self._reference_weights, storage.without_prefix("start.", saved))
            restore_adam(self._optimiser, storage.without_prefix("adam.", saved))
        if ranks.count > 1:
            check_same_weights(to_numpy(self._parameters), ranks)

    def state(self) -> Tensors:
        return (
            storage.with_prefix("weights.", to_numpy(self._parameters))
            | storage.with_prefix("start.", to_numpy(self._reference_weights))
            | storage.with_prefix("adam.", adam_state(self._optimiser))
        )

    def update(self, batch: Batch, updates: int = 1) -> tuple[dict[str, float], list[np.ndarray]]:
        """Take `updates` optimiser steps on the batch. Return the last's metrics and each completion's `logp_train`.

        With several ranks, each brings whole groups, and the steps are those of one learner on all of them.
        """
        config = self._config
        own = [(len(completion.token_ids), bool(completion.is_truncated)) for completion in batch.completions]
        parts = self._ranks.gather([(*pair, reward) for pair, reward in zip(own, batch.rewards.tolist(), strict=True)])
        lengths, is_truncated, rewards = map(np.array, zip(*itertools.chain(*parts), strict=True))
        first = sum(map(len, parts[: self._ranks.index]))
        rows = slice(first, first + len(own))

        advantages = objective.group_advantages(rewards.reshape(-1, config.group_size), config.advantage_scaling)
        is_masked = is_truncated & config.mask_cut_off
        loss_weights = objective.loss_weights(lengths, ~is_masked, config.loss_normalisation, config.max_new_tokens)
        microbatches = self._make_microbatches(batch, advantages.ravel()[rows], loss_weights[rows], is_masked[rows])

        for _ in range(updates):
            metrics = self._optimiser_step(microbatches, token_count=lengths.sum())
        entropy_sum = self._ranks.sum(sum(microbatch.entropy_sum for microbatch in microbatches))
        metrics["entropy"] = entropy_sum / lengths.sum()
        metrics["equal_reward_share"] = (advantages == 0).all(axis=1).mean()
        return {name: float(value) for name, value in metrics.items()}, _gather_logp_train(microbatches, lengths[rows])

    def _make_microbatches(
        self, batch: Batch, advantages: np.ndarray, loss_weights: np.ndarray, is_masked: np.ndarray
    ) -> list[_Microbatch]:
        """Completions that can give no gradient go apart, since a pass without one takes under half the time."""
        config = self._config
        has_gradient = ~is_masked & ((advantages != 0) | (config.kl_coef > 0))

        microbatches = []
        for needs_gradient in (True, False):
            selected = np.flatnonzero(has_gradient == needs_gradient)
            for start in range(0, len(selected), config.microbatch):
                indices = selected[start : start + config.microbatch]
                microbatch = _Microbatch(
                    indices=indices,
                    prompts=[batch.prompts[index] for index in indices],
                    completions=[batch.completions[index] for index in indices],
                    advantages=advantages[indices],
                    loss_weights=loss_weights[indices],
                    needs_gradient=needs_gradient,
                )
                microbatches.append(microbatch)
        return microbatches

    def _optimiser_step(self, microbatches: Sequence[_Microbatch], token_count: int) -> dict[str, float]:
        """Accumulate the gradient over the microbatches, and step. If none gives a gradient, no step is taken."""
        self._optimiser.zero_grad()
        metrics = defaultdict(float, policy_loss=0.0, clip_fraction=0.0)
        for microbatch in microbatches:
            if microbatch.needs_gradient:
                for name, value in self._backward(microbatch).items():
                    metrics[name] += value
            elif microbatch.logp_train is None:  # the mismatch metrics need it all the same
                with torch.no_grad():
                    _record_first_pass(microbatch, self._forward(microbatch))

        parts = self._ranks.gather((metrics, any(microbatch.needs_gradient for microbatch in microbatches)))
        names, has_gradient = {name: None for part, _ in parts for name in part}, any(flag for _, flag in parts)
        metrics = defaultdict(float, {name: sum(part.get(name, 0.0) for part, _ in parts) for name in names})
        for name in metrics.keys() & {"clip_fraction", "reference_kl"}:
            metrics[name] /= token_count
        metrics["gradient_norm"] = self._clip_and_step() if has_gradient else 0.0
        return dict(metrics)

    @torch.enable_grad()
    def _backward(self, microbatch: _Microbatch) -> dict[str, float]:
        """Add the microbatch's term of the loss to the gradient, and return its sums for the metrics."""
        config = self._config
        if config.kl_coef and microbatch.logp_reference is None:
            with torch.no_grad(), swapped_parameters(self._parameters, self._reference_weights):
                microbatch.logp_reference = self._forward(microbatch).logp

        current = self._forward(microbatch)
        logp, mask = current.logp, current.completion_mask  # (N, T)
        logp_train = microbatch.logp_train
        if logp_train is None:
            logp_train = _record_first_pass(microbatch, current)
        reported = np.concatenate([completion.logp_sampler for completion in microbatch.completions])
        logp_sampler = logp_train.masked_scatter(mask, logp_train.new_tensor(reported))
        advantages = logp.new_tensor(microbatch.advantages)  # (N,)
        loss_weights = logp.new_tensor(microbatch.loss_weights)  # (N,)

        correction = importance_weights(logp_train, logp_sampler, config.correction, config.C, mask=mask)
        token_losses, is_clipped = objective.clipped_surrogate(
            logp, logp_train, advantages, config.clip_low, config.clip_high
        )
        loss = (correction * token_losses).sum(dim=1) @ loss_weights  # the correction is 0 at padding
        sums = {"policy_loss": loss.item(), "clip_fraction": (is_clipped & mask).sum().item()}

        if microbatch.logp_reference is not None:
            kl = objective.k3_estimate(logp, microbatch.logp_reference).sum(dim=1)
            loss = loss + (config.kl_coef * kl) @ loss_weights
            sums["reference_kl"] = kl.sum().item()

        loss.backward()
        return sums

    def _forward(self, microbatch: _Microbatch) -> TokenLogprobs:
        completions = microbatch.completions
        completion_ids = [completion.token_ids for completion in completions]
        masks = [completion.sampling_mask for completion in completions if completion.sampling_mask is not None]
        return compute_logprobs(self._causal_lm, microbatch.prompts, completion_ids, self.sampling, masks or None)

    def _clip_and_step(self) -> float:
        """Clip the gradient and step the optimiser. Return the gradient's norm before clipping."""
        sum_gradients(self._parameters.values(), self._ranks)
        norm = torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._config.max_grad_norm).item()
        if not np.isfinite(norm):
            raise RunError(
                f"The gradient's norm is {norm}, so no step was taken. Lower the learning rate, or use a correction "
                "that bounds its weights."
            )
        self._optimiser.step()
        return norm


def _record_first_pass(microbatch: _Microbatch, logprobs: TokenLogprobs) -> Tensor:
    """Store `logp_train` and the entropy, from a forward pass before any update on the batch. Return `logp_train`."""
    microbatch.logp_train = logprobs.logp.detach()
    microbatch.entropy_sum = logprobs.entropy.sum().item()
    return microbatch.logp_train


def _gather_logp_train(microbatches: Sequence[_Microbatch], lengths: np.ndarray) -> list[np.ndarray]:
    """Each completion's `logp_train` without its padding, in the batch's order."""
    padded: dict[int, np.ndarray] = {}
    for microbatch in microbatches:
        assert microbatch.logp_train is not None
        padded.update(zip(microbatch.indices.tolist(), microbatch.logp_train.cpu().numpy(), strict=True))
    return [padded[index][:length] for index, length in enumerate(lengths)]
