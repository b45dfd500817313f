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
from offbeat.cloning.loop import Course, run_rounds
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
from offbeat.runs.folder import RunFolder
from offbeat.runs.journal import Watch
from offbeat.runs.result import Result
from offbeat.sampling.evaluation import evaluate_policy
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors

# A teacher with no noise would drive the deviation, and the loss with it, down for ever.
LOWEST_LOG_STD = -5.0
# Adam moves a parameter by about its rate, and the log deviation has several units to go.
LOG_STD_RATE_FACTOR = 3.0
_WORK_A_PIXEL = 100
_ROWS_A_PASS, _IMAGES_A_PASS = 8192, 256


def run_cloning(
    folder: RunFolder,
    config: CloneConfig,
    demos: OfflineDataset,
    spec: PolicySpec,
    start: Policy | None,
    source: EnvSource | None,
    watch: Watch,
) -> Result:
    """Train from the folder's checkpoint, or from `start` or fresh weights if it has none."""
    assert config.effective_batch is not None
    checkpoint, metadata = folder.read_checkpoint(), folder.read_config()["metadata"]
    if spec.preprocessor.image_fields:
        keep_freed_memory()
    stacked_view = FrameStackView(demos, spec.preprocessor)
    normaliser = _normaliser(config, demos, stacked_view, start, checkpoint[0] if checkpoint else None)
    rows = prepare(
        demos,
        stacked_view,
        normaliser,
        config.sequence_length if spec.memory else None,
        has_true_bounds=not spec.is_inferred,
    )
    first = _first_weights(config, spec, rows, start) | storage.without_prefix(
        "fixed.", checkpoint[0] if checkpoint else {}
    )
    lesson = _lesson(config, spec, rows, first)
    trained_as = _trained_names(lesson.module)

    def policy_of(learner: Learner) -> Policy:
        weights = first | {name: learner.best[own] for name, own in trained_as.items()}
        weights = with_actions_mapped(spec, weights, rows.action_scale, rows.action_centre)
        return Policy(spec, weights, normaliser, value_scale=None, metadata=metadata)

    def write(learner: Learner, provenance: dict[str, Any]) -> dict[str, Any]:
        policy = policy_of(learner)
        policy.save(folder.policy, provenance)
        return {"account": demos.summary, **fit_of(policy, rows, demos.action_names)}

    def play(learner: Learner, seed: int) -> float:
        assert source is not None
        return evaluate_policy(policy_of(learner), source, config.eval_episodes, seed).mean_return

    constants = storage.with_prefix("normaliser.", normaliser.tensors() if normaliser else {})
    # An encoder's buffers and frozen weights, which the one that is given on resuming need not share.
    fixed = {name: own for name, own in first.items() if name.startswith(TRUNK) and name not in trained_as}
    constants |= storage.with_prefix("fixed.", fixed)
    parameters = sum(values.size for name, values in first.items() if name.startswith("actor."))
    pixels = sum(math.prod(picture.shape) for picture in spec.preprocessor.image_fields)
    with limit_threads((parameters + _WORK_A_PIXEL * pixels) * (config.microbatch or config.effective_batch)):
        course = Course(lesson, write, source, play, demos.fingerprint(), demos.counts, constants)
        return run_rounds(folder, config, course, checkpoint, watch)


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
