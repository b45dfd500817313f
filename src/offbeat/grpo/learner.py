"""The tuning learner: sampled groups and their rewards in, metrics out. It touches no file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offbeat import storage
from offbeat.errors import RunError
from offbeat.grpo import objective
from offbeat.grpo.config import GRPOConfig
from offbeat.language.causal_lm import Ids
from offbeat.language.checks import checked_causal_lm
from offbeat.language.models import LanguageModel
from offbeat.language.sampler import Completion
from offbeat.language.sampling_params import SamplingParams
from offbeat.language.scoring import Scores, score_completions
from offbeat.mismatch.weights import importance_weights
from offbeat.policies.tensors import adam_state, copy_into, restore_adam, swapped_parameters, to_numpy
from offbeat.storage import Tensors


@dataclass(frozen=True)
class Batch:
    """An entry for each completion. A group's are consecutive."""

    prompts: Sequence[Ids]
    completions: Sequence[Completion]
    rewards: np.ndarray


@dataclass
class _Part:
    """A microbatch. What the first update finds out about it serves the later ones."""

    rows: np.ndarray
    needs_gradient: bool
    train: Scores | None = None
    logp_reference: Tensor | None = None


class Learner:
    """The model's weights as it is given are the starting model's. `saved` is an earlier learner's `state()`."""

    def __init__(self, config: GRPOConfig, model: LanguageModel, saved: Tensors | None = None) -> None:
        self.config, self.model, self.causal_lm = config, model, checked_causal_lm(model)
        self.sampling, self._trained = SamplingParams(config.temperature, config.top_k, config.top_p), model.trained()
        self._optimiser = torch.optim.Adam(self._trained.values(), config.learning_rate, fused=True)
        self._start = {name: own.detach().clone() for name, own in self._trained.items()} if config.kl_coef else {}
        if saved:
            copy_into(self._trained, storage.without_prefix("weights.", saved))
            copy_into(self._start, storage.without_prefix("start.", saved))
            restore_adam(self._optimiser, storage.without_prefix("adam.", saved))

    def state(self) -> Tensors:
        parts = {"weights.": to_numpy(self._trained), "start.": to_numpy(self._start)}
        parts["adam."] = adam_state(self._optimiser)
        return {prefix + name: own for prefix, part in parts.items() for name, own in part.items()}

    def update(self, batch: Batch, updates: int = 1) -> tuple[dict[str, float], list[np.ndarray]]:
        """Returns the last update's metrics, and each completion's `logp_train`."""
        config = self.config
        groups = batch.rewards.reshape(-1, config.group_size)
        advantages = objective.advantages_of(groups, config.advantage_scaling).ravel()
        lengths = np.array([len(own.ids) for own in batch.completions])
        counts = ~np.array([own.is_cut_off and config.mask_cut_off for own in batch.completions])
        shares = objective.token_shares(lengths, counts, config.loss_normalisation, config.max_new_tokens)
        # Rows that can give no gradient are scored without one, which takes under half the time.
        is_active = counts & ((advantages != 0) | (config.kl_coef > 0))
        parts = [
            _Part(rows[first : first + config.microbatch], flag)
            for flag, rows in ((True, np.flatnonzero(is_active)), (False, np.flatnonzero(~is_active)))
            for first in range(0, len(rows), config.microbatch)
        ]
        for _ in range(updates):
            self._optimiser.zero_grad()
            sums = [self._accumulate(batch, part, advantages, shares) for part in parts]
            metrics = {name: sum(own.get(name, 0.0) for own in sums) for name in sums[0]}
            metrics["gradient_norm"] = self._step() if is_active.any() else 0.0
        logp_train: list[Any] = [None] * len(lengths)
        entropy = 0.0
        for part in parts:
            assert part.train is not None
            entropy += part.train.entropy.sum().item()
            for row, values in zip(part.rows, part.train.logp.cpu().numpy(), strict=True):
                logp_train[row] = values[: lengths[row]]
        metrics |= {
            name: metrics[name] / lengths.sum() for name in ("clip_fraction", "reference_kl") if name in metrics
        }
        metrics["entropy"] = entropy / lengths.sum()
        metrics["equal_reward_share"] = (~advantages.reshape(groups.shape).any(axis=1)).mean()
        return {name: float(value) for name, value in metrics.items()}, logp_train

    def _accumulate(self, batch: Batch, part: _Part, advantages: np.ndarray, shares: np.ndarray) -> dict[str, float]:
        """Add a microbatch's share of the gradient. Returns its share of the loss, and sums over its tokens."""
        config = self.config
        if not part.needs_gradient:
            with torch.no_grad():
                part.train = part.train or self._score(batch, part.rows)
            return {"policy_loss": 0.0, "clip_fraction": 0.0}
        if config.kl_coef and part.logp_reference is None:
            with torch.no_grad(), swapped_parameters(self._trained, self._start):
                part.logp_reference = self._score(batch, part.rows).logp
        with torch.enable_grad():
            live = self._score(batch, part.rows)
            part.train = train = part.train or live._replace(logp=live.logp.detach())
            sampled = np.concatenate([batch.completions[row].logp_sampler for row in part.rows])
            logp_sampler = train.logp.masked_scatter(live.mask, train.logp.new_tensor(sampled))
            weights = importance_weights(train.logp, logp_sampler, config.correction, config.C, mask=live.mask)
            own_advantages, own_shares = (live.logp.new_tensor(values[part.rows]) for values in (advantages, shares))
            losses, is_clipped = objective.surrogate(
                live.logp, train.logp, own_advantages, config.clip_low, config.clip_high
            )
            loss = (weights * losses).sum(dim=1) @ own_shares
            sums = {"policy_loss": loss.item(), "clip_fraction": (is_clipped & live.mask).sum().item()}
            if part.logp_reference is not None:
                kl = objective.k3(live.logp, part.logp_reference).sum(dim=1)
                loss, sums["reference_kl"] = loss + config.kl_coef * kl @ own_shares, kl.sum().item()
            loss.backward()
        return sums

    def _score(self, batch: Batch, rows: np.ndarray) -> Scores:
        completions = [batch.completions[row] for row in rows]
        kept = [own.kept for own in completions if own.kept is not None] or None
        return score_completions(
            self.causal_lm, [batch.prompts[row] for row in rows], [own.ids for own in completions], self.sampling, kept
        )

    def _step(self) -> float:
        norm = torch.nn.utils.clip_grad_norm_(self._trained.values(), self.config.max_grad_norm).item()
        if not np.isfinite(norm):
            raise RunError(
                f"The gradient's norm is {norm}, so no step was taken. Lower the learning rate, or use a correction "
                "that bounds its weights."
            )
        self._optimiser.step()
        return norm
