"""Cloning into a control policy."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offbeat import storage
from offbeat.cloning.config import CloneConfig
from offbeat.cloning.learner import Learner, SupervisedTask
from offbeat.cloning.rows import Rows, fit_normaliser, fit_of, prepare
from offbeat.data.demos.frame_stack import FrameStackView
from offbeat.data.demos.reading import OfflineDataset
from offbeat.envs.sources import EnvSource
from offbeat.host import keep_freed_memory
from offbeat.policies.inputs import Embed, NetworkInputs
from offbeat.policies.modules import ActorCritic, limit_threads, usable_device
from offbeat.policies.normaliser import RunningMeanStd
from offbeat.policies.policy import Policy
from offbeat.policies.spec import LOG_STD, TRUNK, PolicySpec, initial_weights, with_actions_mapped
from offbeat.policies.trunk import embed_in_batches
from offbeat.runs.folder import Checkpoint
from offbeat.sampling.evaluation import evaluate_policy
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors
from offbeat.training.trainer import RunContext

# A teacher with no noise would drive the deviation, and the loss with it, down for ever.
LOWEST_LOG_STD = -5.0
# Adam moves a parameter by about its rate, and the log deviation has several units to go.
LOG_STD_RATE_FACTOR = 3.0
_WORK_A_PIXEL = 100
_ROWS_A_PASS, _IMAGES_A_PASS = 8192, 256


class ControlModel:
    """A `ClonedModel` for an MLP policy. Without a checkpoint it begins from `start`, or from fresh weights."""

    def __init__(
        self,
        config: CloneConfig,
        dataset: OfflineDataset,
        spec: PolicySpec,
        start: Policy | None,
        context: RunContext,
        checkpoint: Checkpoint | None,
    ) -> None:
        saved = checkpoint.tensors if checkpoint else None
        self._dataset, self._spec, self._context = dataset, spec, context
        self.data_fingerprint, self.data_counts = dataset.fingerprint(), dataset.counts
        if spec.preprocessor.image_fields:
            keep_freed_memory()

        stacked_view = FrameStackView(dataset, spec.preprocessor)
        self._normaliser = normaliser = _normaliser(config, dataset, stacked_view, start, saved)
        sequence_length = config.sequence_length if spec.memory else None
        self._rows = prepare(dataset, stacked_view, normaliser, sequence_length, has_true_bounds=not spec.is_inferred)
        weights = _first_weights(config, spec, self._rows, start) | storage.without_prefix("fixed.", saved or {})
        self._initial_weights = weights
        self.task = _lesson(config, spec, self._rows, weights)
        self._learner_names = _trained_names(self.task.module)

        # An encoder's buffers and frozen weights, which the one that is given on resuming need not share.
        frozen = {name: weights[name] for name in weights if name.startswith(TRUNK) and name not in self._learner_names}
        self.constants = storage.with_prefix("fixed.", frozen)
        self.constants |= storage.with_prefix("normaliser.", normaliser.tensors() if normaliser else {})

        parameters = sum(values.size for name, values in weights.items() if name.startswith("actor."))
        pixels = sum(math.prod(field.shape) for field in spec.preprocessor.image_fields)
        work_per_pass = (parameters + _WORK_A_PIXEL * pixels) * (config.microbatch or config.effective_batch)
        context.resources.enter_context(limit_threads(work_per_pass))

    def save_policy(self, learner: Learner, steps: int) -> dict[str, Any]:
        policy = self._best_policy(learner)
        policy.save(self._context.folder.policy, {"steps": steps})
        return {"account": self._dataset.summary, **fit_of(policy, self._rows, self._dataset.action_names)}

    def mean_return(self, learner: Learner, source: EnvSource, episodes: int, seed: int) -> float:
        return evaluate_policy(self._best_policy(learner), source, episodes, seed).mean_return

    def _best_policy(self, learner: Learner) -> Policy:
        trained = {name: learner.best[learner_name] for name, learner_name in self._learner_names.items()}
        weights = self._initial_weights | trained
        weights = with_actions_mapped(self._spec, weights, self._rows.action_scale, self._rows.action_centre)
        return Policy(self._spec, weights, self._normaliser, value_scale=None, metadata=self._context.metadata)


def _lesson(config: CloneConfig, spec: PolicySpec, rows: Rows, weights: Tensors) -> SupervisedTask:
    device = usable_device(config.device)
    actor = ActorCritic(spec, weights).to(device).actor

    def losses_at(inputs: NetworkInputs, at: np.ndarray) -> Tensor:
        actions, clipped, masks = (
            None if own is None else torch.from_numpy(own.take(at, axis=0)).to(device)
            for own in (rows.actions, rows.clipped, rows.masks)
        )
        assert actions is not None
        return -actor.distribution(actor.embed(inputs), masks).log_prob(actions, clipped)

    special: dict[str, Any] = {"rate_factors": {"log_std": LOG_STD_RATE_FACTOR}, "floors": {"log_std": LOWEST_LOG_STD}}
    a_pass = _IMAGES_A_PASS if spec.preprocessor.image_fields else _ROWS_A_PASS
    lesson = SupervisedTask(
        actor, lambda at: losses_at(rows.inputs(at), at), rows.weights, rows.train, rows.validation, a_pass, **special
    )
    return (
        lesson
        if actor.trunk is None or not spec.memory
        else _in_pieces(lesson, rows, losses_at, partial(embed_in_batches, actor.trunk, device=device), spec.memory)
    )


def _in_pieces(
    lesson: SupervisedTask,
    rows: Rows,
    losses_at: Callable[[NetworkInputs, np.ndarray], Tensor],
    embed: Embed,
    width: int,
) -> SupervisedTask:
    """The same loss, with pieces of episodes for rows. The memory before each is worked out anew for every round."""
    chunks = rows.chunks
    assert chunks is not None
    memory, mean_length = np.zeros((len(chunks.lengths), width), np.float32), float(chunks.lengths.mean())
    totals = np.add.reduceat(rows.weights[chunks.order], chunks.starts)

    def losses_of(part: np.ndarray) -> Tensor:
        at, owners = chunks.rows(part), np.repeat(np.arange(len(part)), chunks.lengths[part])
        losses = losses_at(chunks.inputs(part, rows.inputs, memory), at)
        shares = torch.from_numpy(rows.weights[at] / totals[part][owners].clip(1e-30)).to(losses.device)
        return losses.new_zeros(len(part)).index_add(0, torch.from_numpy(owners).to(losses.device), shares * losses)

    train, validation = (np.flatnonzero(np.isin(chunks.first_rows, own)) for own in (rows.train, rows.validation))
    return replace(
        lesson,
        losses_of=losses_of,
        weights=totals / mean_length,
        train=train,
        validation=validation,
        rows_a_pass=max(1, int(lesson.rows_a_pass / mean_length)),
        rows_a_unit=mean_length,
        refresh=partial(chunks.unroll, embed, rows.inputs, memory),
    )


def _trained_names(actor: nn.Module) -> dict[str, str]:
    """From the policy file's names to the learner's. A parameter that is shared has several of the first."""
    names = {own: name for name, own in actor.named_parameters() if own.requires_grad}
    return {name: names[own] for name, own in actor.named_parameters("actor", remove_duplicate=False) if own in names}


def _first_weights(config: CloneConfig, spec: PolicySpec, rows: Rows, start: Policy | None) -> Tensors:
    fresh = initial_weights(spec, generator(config.seed, Stream.WEIGHTS), actor_gain=0.01, critic_gain=1.0, log_std=0.0)
    if start is None:
        return fresh
    weights = with_actions_mapped(spec, start.weights, 1 / rows.action_scale, -rows.action_centre / rows.action_scale)
    weights[LOG_STD] = weights[LOG_STD].clip(LOWEST_LOG_STD, None)
    return fresh | {name: values for name, values in weights.items() if name.startswith("actor.")}


def _normaliser(
    config: CloneConfig,
    demos: OfflineDataset,
    stacked_view: FrameStackView,
    start: Policy | None,
    saved: Tensors | None,
) -> RunningMeanStd | None:
    if saved is not None:
        moments = storage.without_prefix("normaliser.", saved)
        return RunningMeanStd.from_tensors(moments) if moments else None
    if start is not None:
        return start.normaliser
    return fit_normaliser(demos, stacked_view) if config.normalise_obs else None
