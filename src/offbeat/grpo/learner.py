"""GRPO's update: from a batch of completions and their rewards to optimiser steps. It touches no file.

A token has up to four log-probabilities:

    logp_sampler     reported by the rollout engine that sampled it
    logp_train       the trainer's, before the batch's first update (TRL's old_per_token_logps)
    logp             the trainer's now, with a gradient
    logp_reference   the starting model's, for the KL penalty
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offbeat import storage
from offbeat.errors import RunError
from offbeat.grpo import objective
from offbeat.grpo.config import GRPOConfig
from offbeat.grpo.microbatches import split_by_tokens
from offbeat.grpo.weights import ShardedWeights, WholeWeights
from offbeat.language.causal_lm import TokenIds
from offbeat.language.checks import make_checked_causal_lm
from offbeat.language.generation import Completion, SamplingParams
from offbeat.language.logprobs import TokenLogprobs, score_completions
from offbeat.language.models import LanguageModel
from offbeat.mismatch.weights import importance_weights
from offbeat.policies.torch_utils import adam_tensors, copy_into, restore_adam, to_numpy
from offbeat.ranks import ALONE, Ranks
from offbeat.storage import Tensors
from offbeat.training.followers import check_same_weights

Sums = dict[str, float]

_METRICS_PER_TOKEN = ("entropy", "clip_fraction", "reference_kl", "teacher_kl", "rejected_share")


@dataclass(frozen=True)
class Batch:
    """A rollout. Each field has an entry for each completion, and a group's entries are consecutive."""

    prompts: Sequence[TokenIds]
    completions: Sequence[Completion]
    rewards: np.ndarray


class Update(NamedTuple):
    """What training on a batch gave."""

    metrics: dict[str, float]
    """Of its last optimiser step."""
    logp_train: list[np.ndarray]
    """Of each completion's sampled tokens."""
    advantages: np.ndarray


@dataclass
class _Microbatch:
    """The completions of one forward pass. The batch's first update fills in the rest, and later updates reuse it."""

    rows: list[int]
    prompts: list[TokenIds]
    completions: list[Completion]
    advantages: np.ndarray
    loss_weights: np.ndarray

    logp_train: Tensor | None = None
    correction: Tensor | None = None
    logp_reference: Tensor | None = None


class Learner:
    """Trains `model`. Its weights as given are the KL's reference. `saved` is an earlier `state()`.

    With full weights on several ranks it is the run's `Shards`, and only `gather` brings `model` up to date.
    """

    def __init__(
        self,
        config: GRPOConfig,
        model: LanguageModel,
        saved: Tensors | None = None,
        ranks: Ranks = ALONE,
        teacher: LanguageModel | None = None,
    ) -> None:
        self._config, self._ranks, self._given_model = config, ranks, model
        self.sampling = SamplingParams.of(config)
        self.teacher = make_checked_causal_lm(teacher) if teacher else None
        if saved:
            copy_into(model.trainable_parameters(), storage.without_prefix("weights.", saved))
        if ranks.count > 1:
            check_same_weights(to_numpy(model.trainable_parameters()), ranks)

        self.is_sharded = ranks.count > 1 and model.spec.lora_rank is None
        self._weights = ShardedWeights(config, model, ranks) if self.is_sharded else WholeWeights(config, model, ranks)
        self.model = self._weights.model
        """With the current weights, for one rank to sample from."""
        self._optimiser = torch.optim.Adam(self._weights.parameters.values(), config.learning_rate, fused=True)
        self._gathered_state: Tensors = {}
        self.is_gathered = False

        self._reference_weights = self.copy_weights() if config.kl_coef and not saved else {}
        if saved:
            start = sorted(storage.without_prefix("start.", saved).items())
            self._reference_weights = {name: self._weights.to_tensor(array) for name, array in start}
            restore_adam(self._optimiser, storage.without_prefix("adam.", saved), self._weights.to_tensor)

    def copy_weights(self) -> dict[str, Tensor]:
        return {name: parameter.detach().clone() for name, parameter in self._weights.parameters.items()}

    def state(self) -> Tensors:
        if self.is_gathered:
            return self._gathered_state
        parts = {
            "weights": self._weights.parameters,
            "start": self._reference_weights,
            "adam": adam_tensors(self._optimiser),
        }
        return self._weights.to_arrays(
            {f"{part}.{name}": x for part, tensors in parts.items() for name, x in tensors.items()}
        )

    def gather(self) -> None:
        """Bring the shards to the first rank, for its `state()` and its given model."""
        if not self.is_gathered:
            self._gathered_state, self.is_gathered = self.state(), True
            if self._ranks.is_first:
                copy_into(self._given_model.trainable_parameters(), storage.without_prefix("weights.", self.state()))

    @torch.no_grad()
    def score(
        self,
        prompts: Sequence[TokenIds],
        completions: Sequence[Completion],
        weights: Mapping[str, Tensor] | None = None,
        sampling: SamplingParams | None = None,
    ) -> list[np.ndarray]:
        """The log-probabilities of each completion's sampled tokens, under the current weights or earlier ones."""
        microbatches, logp = split_by_tokens(range(len(prompts)), prompts, completions, self._config), []
        with (
            self._weights.swapped(weights) if weights else contextlib.nullcontext(),
            self._weights.passes(len(microbatches)),
        ):
            for rows in microbatches:
                own = [completions[row] for row in rows]
                score = partial(
                    score_completions,
                    prompts=[prompts[row] for row in rows],
                    completions=own,
                    sampling=sampling or self.sampling,
                )
                logp += _without_padding(self._weights.forward(score).logp, own)
        return logp

    def update(self, batch: Batch, updates: int = 1) -> Update:
        """Take `updates` optimiser steps on the batch.

        With several ranks, each brings whole groups, and the steps are those of one learner on all of them.
        """
        config = self._config
        self._gathered_state, self.is_gathered = {}, False
        own = [(len(completion.logp_sampler), bool(completion.is_truncated)) for completion in batch.completions]
        parts = self._ranks.gather([(*pair, reward) for pair, reward in zip(own, batch.rewards.tolist(), strict=True)])
        lengths, is_truncated, rewards = map(np.array, zip(*itertools.chain(*parts), strict=True))
        first = sum(map(len, parts[: self._ranks.index]))
        rows = slice(first, first + len(own))

        all_advantages = objective.group_advantages(rewards.reshape(-1, config.group_size), config.advantage_scaling)
        is_in_loss = ~(is_truncated & config.mask_cut_off)
        loss_weights = objective.loss_weights(lengths, is_in_loss, config.loss_normalisation, config.max_new_tokens)
        has_gradient = is_in_loss & ((all_advantages.ravel() != 0) | bool(config.kl_coef or self.teacher))
        advantages = all_advantages.ravel()[rows]
        # Completions that can give no gradient go apart, since a pass without one takes under half the time.
        trained, only_scored = (
            self._make_microbatches(batch, np.flatnonzero(flags[rows]), advantages, loss_weights[rows])
            for flags in (has_gradient, ~has_gradient)
        )

        batch_sums = self._score_before_updating(trained, only_scored)
        for _ in range(updates):
            step_sums = self._accumulate_gradient(trained, batch_sums)
            gradient_norm = self._clip_and_step() if has_gradient.any() else 0.0
        self._weights.refresh_model()

        metrics = self._sum_over_ranks({"policy_loss": 0.0, "clip_fraction": 0.0, **batch_sums, **step_sums})
        metrics |= {name: metrics[name] / lengths.sum() for name in _METRICS_PER_TOKEN if name in metrics}
        metrics |= {"gradient_norm": gradient_norm, "equal_reward_share": (all_advantages == 0).all(axis=1).mean()}
        logp_train = _in_batch_order([*trained, *only_scored])
        return Update({name: float(value) for name, value in metrics.items()}, logp_train, advantages)

    def _make_microbatches(
        self, batch: Batch, rows: np.ndarray, advantages: np.ndarray, loss_weights: np.ndarray
    ) -> list[_Microbatch]:
        return [
            _Microbatch(
                rows=part,
                prompts=[batch.prompts[row] for row in part],
                completions=[batch.completions[row] for row in part],
                advantages=advantages[part],
                loss_weights=loss_weights[part],
            )
            for part in split_by_tokens(rows.tolist(), batch.prompts, batch.completions, self._config)
        ]

    @torch.no_grad()
    def _score_before_updating(self, trained: Sequence[_Microbatch], only_scored: Sequence[_Microbatch]) -> Sums:
        """Make the passes that need no gradient: the reference's, and those for the mismatch metrics alone."""
        sums: Sums = defaultdict(float)
        if self._reference_weights:
            with self._weights.swapped(self._reference_weights), self._weights.passes(len(trained)):
                for microbatch in trained:
                    microbatch.logp_reference = self._forward(microbatch, uses_teacher=False).logp
        with self._weights.passes(len(only_scored)):
            for microbatch in only_scored:
                self._record_first_pass(microbatch, self._forward(microbatch), sums)
        return sums

    @torch.enable_grad()
    def _accumulate_gradient(self, microbatches: Sequence[_Microbatch], batch_sums: Sums) -> Sums:
        """Add each microbatch's term of the loss to a fresh gradient, and return their sums for the metrics."""
        self._optimiser.zero_grad()
        sums: Sums = defaultdict(float)
        with self._weights.passes(len(microbatches)):
            for microbatch in microbatches:
                current = self._forward(microbatch)
                if microbatch.logp_train is None:
                    self._record_first_pass(microbatch, current, batch_sums)
                self._weights.backward(self._loss(microbatch, current, sums))
        return sums

    def _loss(self, microbatch: _Microbatch, current: TokenLogprobs, sums: Sums) -> Tensor:
        config, logp, mask = self._config, current.logp, current.completion_mask  # (N, T)
        advantages, loss_weights = map(logp.new_tensor, (microbatch.advantages, microbatch.loss_weights))  # (N,)
        assert microbatch.logp_train is not None and microbatch.correction is not None

        token_losses, is_clipped = objective.policy_losses(
            config.loss, logp, microbatch.logp_train, mask, advantages, config.clip_low, config.clip_high
        )
        loss = (microbatch.correction * token_losses).sum(dim=1) @ loss_weights  # the correction is 0 at padding
        sums["policy_loss"] += loss.item()
        sums["clip_fraction"] += (is_clipped & mask).sum().item()

        if microbatch.logp_reference is not None:
            kl = objective.k3_estimate(logp, microbatch.logp_reference).sum(dim=1)
            loss = loss + config.kl_coef * kl @ loss_weights
            sums["reference_kl"] += kl.sum().item()
        if self.teacher:
            loss = loss + config.teacher_coef * current.teacher_kl.sum(dim=1) @ loss_weights
        return loss

    def _forward(self, microbatch: _Microbatch, *, uses_teacher: bool = True) -> TokenLogprobs:
        teacher = self.teacher if uses_teacher else None
        return self._weights.forward(
            lambda causal_lm: score_completions(
                causal_lm, microbatch.prompts, microbatch.completions, self.sampling, teacher
            )
        )

    def _record_first_pass(self, microbatch: _Microbatch, logprobs: TokenLogprobs, sums: Sums) -> None:
        """Keep `logp_train` and the importance weights, from a forward pass before any update on the batch."""
        config, mask = self._config, logprobs.completion_mask
        microbatch.logp_train = logp_train = logprobs.logp.detach()
        reported = np.concatenate([completion.logp_sampler for completion in microbatch.completions])
        microbatch.correction = importance_weights(
            logp_train,
            logp_train.masked_scatter(mask, logp_train.new_tensor(reported)),
            config.correction,
            config.C,
            mask=mask,
            geometric_bounds=config.geometric_bounds or None,  # type: ignore[arg-type]
            off_policy_threshold=config.off_policy_threshold,
            advantages=None if config.off_policy_threshold is None else logp_train.new_tensor(microbatch.advantages),
        )

        sums["entropy"] += logprobs.entropy.sum().item()
        if self.teacher:
            sums["teacher_kl"] += logprobs.teacher_kl.sum().item()
        if config.geometric_bounds or config.off_policy_threshold is not None or config.correction.endswith("_mask"):
            sums["rejected_share"] += (mask & (microbatch.correction == 0)).sum().item()

    def _clip_and_step(self) -> float:
        """Clip the gradient and step the optimiser. Return the gradient's norm before clipping."""
        norm = self._weights.clip_gradient(self._config.max_grad_norm)
        if not np.isfinite(norm):
            raise RunError(
                f"The gradient's norm is {norm}, so no step was taken. Lower the learning rate, or use a correction "
                "that bounds its weights."
            )
        self._optimiser.step()
        return norm

    def _sum_over_ranks(self, sums: Sums) -> Sums:
        parts = self._ranks.gather(sums)
        return {name: sum(part.get(name, 0.0) for part in parts) for name in dict.fromkeys(itertools.chain(*parts))}


def _without_padding(logp: Tensor, completions: Sequence[Completion]) -> list[np.ndarray]:
    return [
        row[: len(completion.logp_sampler)] for row, completion in zip(logp.cpu().numpy(), completions, strict=True)
    ]


def _in_batch_order(microbatches: Sequence[_Microbatch]) -> list[np.ndarray]:
    """Each completion's `logp_train`."""
    by_row: dict[int, np.ndarray] = {}
    for microbatch in microbatches:
        assert microbatch.logp_train is not None
        by_row.update(
            zip(microbatch.rows, _without_padding(microbatch.logp_train, microbatch.completions), strict=True)
        )
    return [by_row[row] for row in range(len(by_row))]
