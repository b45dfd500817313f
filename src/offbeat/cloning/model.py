"""A control policy as the cloning trainer's model: its initial weights, its loss and its policy file."""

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
from offbeat.cloning.examples import Examples, fit_normaliser, measure_fit, prepare_examples
from offbeat.cloning.graphed_steps import FixedShapeLosses
from offbeat.cloning.learner import Learner, SupervisedTask
from offbeat.cuda.transfers import to_device
from offbeat.data.demos.dataset import FrameStackView, OfflineDataset
from offbeat.envs.sources import EnvSource
from offbeat.host import keep_freed_memory
from offbeat.policies.inputs import Embed, NetworkInputs
from offbeat.policies.networks import ActorCritic
from offbeat.policies.policy import Policy
from offbeat.policies.preprocessing import RunningMeanStd
from offbeat.policies.spec import LOG_STD, TRUNK, PolicySpec, initial_weights, with_actions_mapped
from offbeat.policies.torch_utils import limit_threads, usable_device
from offbeat.policies.trunk import embed_in_batches
from offbeat.runs.folder import Checkpoint
from offbeat.sampling.evaluation import evaluate_policy
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors
from offbeat.training.trainer import RunContext

# A deterministic demonstrator would drive the standard deviation, and the loss with it, down without limit.
MIN_LOG_STD = -5.0
# An Adam step moves a parameter by about the learning rate, and the log standard deviation has several units to go.
LOG_STD_LEARNING_RATE_FACTOR = 3.0
VALIDATION_BATCH_SIZE = 8192
IMAGE_VALIDATION_BATCH_SIZE = 256
# The CNN's cost for each input pixel, in MLP parameters. It only decides the number of threads.
_COST_PER_PIXEL = 100


class ControlModel:
    """A `ClonedModel` for a control policy. Without a checkpoint it begins from `start`, or from fresh weights."""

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

        frame_stacks = FrameStackView(dataset, spec.preprocessor)
        self._normaliser = normaliser = _choose_normaliser(config, dataset, frame_stacks, start, saved)
        self._examples = prepare_examples(
            dataset,
            frame_stacks,
            normaliser,
            sequence_length=config.sequence_length if spec.memory else None,
            has_true_bounds=not spec.is_inferred,
        )

        weights = _starting_weights(config, spec, self._examples, start) | storage.without_prefix("fixed.", saved or {})
        self._starting_weights = weights
        self.task = _make_task(config, spec, self._examples, weights)
        self._learner_names = _learner_names_by_policy_name(self.task.module)

        # An encoder's buffers and frozen weights are saved, since the encoder given on resuming may have others.
        frozen = {name: weights[name] for name in weights if name.startswith(TRUNK) and name not in self._learner_names}
        self.constants = storage.with_prefix("fixed.", frozen)
        self.constants |= storage.with_prefix("normaliser.", normaliser.tensors() if normaliser else {})

        n_parameters = sum(values.size for name, values in weights.items() if name.startswith("actor."))
        n_pixels = sum(math.prod(field.shape) for field in spec.preprocessor.image_fields)
        cost_per_pass = (n_parameters + _COST_PER_PIXEL * n_pixels) * (config.microbatch or config.effective_batch)
        context.resources.enter_context(limit_threads(cost_per_pass))

    def save_policy(self, learner: Learner, steps: int) -> dict[str, Any]:
        policy = self._best_policy(learner)
        policy.save(self._context.folder.policy, {"steps": steps})
        return {"account": self._dataset.summary, **measure_fit(policy, self._examples, self._dataset.action_names)}

    def mean_return(self, learner: Learner, source: EnvSource, episodes: int, seed: int) -> float:
        return evaluate_policy(self._best_policy(learner), source, episodes, seed).mean_return

    def _best_policy(self, learner: Learner) -> Policy:
        """The learner's best weights, with the standardisation of the actions undone in the output layer."""
        best = {name: learner.best_weights[learner_name] for name, learner_name in self._learner_names.items()}
        weights = self._starting_weights | best
        weights = with_actions_mapped(self._spec, weights, self._examples.action_std, self._examples.action_mean)
        return Policy(self._spec, weights, self._normaliser, value_scale=None, metadata=self._context.metadata)


def _make_task(config: CloneConfig, spec: PolicySpec, examples: Examples, weights: Tensors) -> SupervisedTask:
    """The task of minimising -log pi(action | observation) over the demonstrated transitions."""
    device = usable_device(config.device)
    actor = ActorCritic(spec, weights).to(device).actor

    def targets(indices: np.ndarray) -> tuple[np.ndarray | None, ...]:
        arrays = examples.actions, examples.masks, examples.saturation
        return tuple(None if array is None else array.take(indices, axis=0) for array in arrays)

    def negative_logp(embedding: Tensor, actions: Tensor, masks: Tensor | None, saturation: Tensor | None) -> Tensor:
        return -actor.distribution(embedding, masks).log_prob(actions, saturation)

    def transition_losses(inputs: NetworkInputs, indices: np.ndarray) -> Tensor:
        return negative_logp(actor.embed(inputs), *to_device(targets(indices), device))

    def batch_arrays(indices: np.ndarray) -> tuple[Any, ...]:
        inputs = examples.inputs(indices)
        return inputs.features, inputs.images, *targets(indices)

    def batch_losses(features: Tensor, images: tuple[Tensor, ...], *rest: Any) -> Tensor:
        return negative_logp(features if actor.trunk is None else actor.trunk.encode(features, list(images)), *rest)

    task = SupervisedTask(
        module=actor,
        compute_losses=lambda indices: transition_losses(examples.inputs(indices), indices),
        weights=examples.weights,
        train=examples.train,
        validation=examples.validation,
        validation_batch_size=IMAGE_VALIDATION_BATCH_SIZE if spec.preprocessor.image_fields else VALIDATION_BATCH_SIZE,
        learning_rate_factors={"log_std": LOG_STD_LEARNING_RATE_FACTOR},
        lower_bounds={"log_std": MIN_LOG_STD},
    )
    if actor.trunk is None or not spec.memory:
        return replace(task, fixed_shapes=FixedShapeLosses(batch_arrays, batch_losses))
    embed = partial(embed_in_batches, actor.trunk, device=device)
    return _make_recurrent_task(task, examples, transition_losses, embed, hidden_size=spec.memory)


def _make_recurrent_task(
    task: SupervisedTask,
    examples: Examples,
    transition_losses: Callable[[NetworkInputs, np.ndarray], Tensor],
    embed: Embed,
    hidden_size: int,
) -> SupervisedTask:
    """The same objective with BPTT chunks as examples. A chunk's loss is the weighted mean over its transitions.

    The hidden state at the start of each chunk is recomputed once in every validation interval.
    """
    chunks = examples.chunks
    assert chunks is not None
    hidden_states = np.zeros((len(chunks.lengths), hidden_size), np.float32)
    mean_length = float(chunks.lengths.mean())
    chunk_weights = np.add.reduceat(examples.weights[chunks.order], chunks.starts)

    def chunk_losses(batch: np.ndarray) -> Tensor:
        transitions = chunks.indices(batch)
        losses = transition_losses(chunks.inputs(batch, examples.inputs, hidden_states), transitions)

        position_in_batch = np.repeat(np.arange(len(batch)), chunks.lengths[batch])
        relative_weights = examples.weights[transitions] / chunk_weights[batch][position_in_batch].clip(1e-30)
        weighted_losses = torch.from_numpy(relative_weights).to(losses.device) * losses
        index = torch.from_numpy(position_in_batch).to(losses.device)
        return losses.new_zeros(len(batch)).index_add(0, index, weighted_losses)

    return replace(
        task,
        compute_losses=chunk_losses,
        weights=chunk_weights / mean_length,
        train=np.flatnonzero(np.isin(chunks.first_indices, examples.train)),
        validation=np.flatnonzero(np.isin(chunks.first_indices, examples.validation)),
        validation_batch_size=max(1, int(task.validation_batch_size / mean_length)),
        transitions_per_example=mean_length,
        refresh_hidden_states=partial(chunks.unroll, embed, examples.inputs, hidden_states),
    )


def _learner_names_by_policy_name(actor: nn.Module) -> dict[str, str]:
    """Map each trainable parameter's name in the policy file to the learner's. A shared one is in the file twice."""
    learner_names = {parameter: name for name, parameter in actor.named_parameters() if parameter.requires_grad}
    return {
        policy_name: learner_names[parameter]
        for policy_name, parameter in actor.named_parameters("actor", remove_duplicate=False)
        if parameter in learner_names
    }


def _starting_weights(config: CloneConfig, spec: PolicySpec, examples: Examples, start: Policy | None) -> Tensors:
    """Fresh weights, or the starting policy's actor, rescaled so that it outputs standardised actions."""
    fresh = initial_weights(spec, generator(config.seed, Stream.WEIGHTS), actor_gain=0.01, critic_gain=1.0, log_std=0.0)
    if start is None:
        return fresh
    mean, std = examples.action_mean, examples.action_std
    weights = with_actions_mapped(spec, start.weights, 1 / std, -mean / std)
    weights[LOG_STD] = weights[LOG_STD].clip(MIN_LOG_STD, None)
    return fresh | {name: values for name, values in weights.items() if name.startswith("actor.")}


def _choose_normaliser(
    config: CloneConfig,
    dataset: OfflineDataset,
    frame_stacks: FrameStackView,
    start: Policy | None,
    saved: Tensors | None,
) -> RunningMeanStd | None:
    """The checkpoint's observation normaliser, or else the starting policy's, or else one fitted to the data."""
    if saved is not None:
        moments = storage.without_prefix("normaliser.", saved)
        return RunningMeanStd.from_tensors(moments) if moments else None
    if start is not None:
        return start.normaliser
    return fit_normaliser(dataset, frame_stacks) if config.normalise_obs else None
