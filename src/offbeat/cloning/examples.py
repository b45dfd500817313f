"""Demonstrations as training examples for a control policy, and a policy's errors on them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from offbeat.data.demos.dataset import TRAIN, VALIDATION, FrameStackView, OfflineDataset
from offbeat.data.large_arrays import compute_rows
from offbeat.envs.layout import Leaf
from offbeat.policies import distributions
from offbeat.policies.actions import ActionMap, centre_and_radius
from offbeat.policies.inputs import NetworkInputs, SequenceChunks
from offbeat.policies.policy import Policy, mlp_outputs
from offbeat.policies.preprocessing import RunningMeanStd, encode_features
from offbeat.policies.spec import LOG_STD

MAX_CONFUSION_MATRIX_SIZE = 20
# Bounds the memory of a pass over the whole dataset.
_MAX_VALUES_PER_BATCH = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Examples:
    """A dataset's transitions, ready for the network. Arrays have one row for each, unless stated otherwise."""

    features: np.ndarray
    """The observations other than images, normalised and one-hot encoded."""
    frame_stacks: FrameStackView
    chunks: SequenceChunks | None
    """The BPTT chunks, for a recurrent policy."""
    masks: np.ndarray | None
    actions: np.ndarray
    """Flat, with the continuous columns standardised, so that one learning rate suits actions in any unit."""
    action_mean: np.ndarray
    """(continuous columns,)"""
    action_std: np.ndarray
    """(continuous columns,), with 1 for a constant column."""
    saturation: np.ndarray | None
    """For each continuous column: 1 at its upper bound, -1 at its lower one, else 0. None if all would be 0."""
    weights: np.ndarray
    train: np.ndarray
    """The indices of the training transitions."""
    validation: np.ndarray
    """The indices of the validation transitions."""

    def inputs(self, indices: np.ndarray) -> NetworkInputs:
        images = self.frame_stacks.images(indices) if self.frame_stacks.preprocessor.image_fields else ()
        return NetworkInputs(self.features.take(indices, axis=0), images)


def fit_normaliser(dataset: OfflineDataset, frame_stacks: FrameStackView) -> RunningMeanStd:
    """The moments of the training observations that have any weight. A constant column is centred, but not scaled."""
    layout = frame_stacks.preprocessor.vectors
    train = dataset.indices(TRAIN)
    moments = RunningMeanStd.identity(layout.n_continuous)
    for batch in _split_into_batches(train[dataset.weights[train] > 0], layout.width):
        continuous, _ = frame_stacks.vectors(batch)
        moments = moments.combine(continuous)
    return moments.with_constants_unscaled()


def prepare_examples(
    dataset: OfflineDataset,
    frame_stacks: FrameStackView,
    normaliser: RunningMeanStd | None,
    *,
    sequence_length: int | None,
    has_true_bounds: bool,
) -> Examples:
    """Normalise the observations and standardise the actions. `has_true_bounds` is False if the bounds are inferred."""
    layout = frame_stacks.preprocessor.vectors
    everything = np.arange(len(dataset.weights))
    obs_features = compute_rows(
        lambda rows: encode_features(layout, normaliser, *frame_stacks.vectors(everything[rows])), len(everything)
    )

    train = dataset.indices(TRAIN)
    actions = ActionMap(dataset.action_layout).to_raw(dataset.actions)
    continuous = actions[:, : dataset.action_layout.n_continuous]  # a view, standardised in place
    train_actions = continuous[train[dataset.weights[train] > 0]]
    mean = train_actions.mean(axis=0, dtype=np.float64)
    std = train_actions.std(axis=0, dtype=np.float64)
    std = np.where(std > 1e-6 * np.abs(mean), std, 1.0)
    continuous -= mean
    continuous /= std

    return Examples(
        features=obs_features,
        frame_stacks=frame_stacks,
        chunks=frame_stacks.chunks(sequence_length) if sequence_length else None,
        masks=dataset.masks,
        actions=actions,
        action_mean=mean,
        action_std=std,
        saturation=_find_saturation(dataset) if has_true_bounds else None,
        weights=dataset.weights,
        train=train,
        validation=dataset.indices(VALIDATION),
    )


def measure_fit(policy: Policy, examples: Examples, action_names: tuple[str, ...]) -> dict[str, Any]:
    """The weighted RMS error of each continuous action, and the confusion matrix of each discrete one.

    They are measured on the validation split, or on the training split if there is none.
    """
    layout = policy.spec.action
    has_validation_data = len(examples.validation) > 0
    indices = examples.validation if has_validation_data else examples.train
    predicted = _deterministic_actions(policy, examples, indices)
    demonstrated = examples.actions[indices]
    weights = examples.weights[indices].astype(np.float64)

    errors, confusions = [], []
    names = iter(action_names)
    for leaf in layout.leaves:
        for element, column in enumerate(range(leaf.columns.start, leaf.columns.stop)):
            name = next(names)
            if leaf.is_continuous:
                targets = demonstrated[:, column] * examples.action_std[column] + examples.action_mean[column]
                errors.append({"name": name, **_rms_error(leaf, element, targets, predicted[:, column], weights)})
            else:
                targets = (demonstrated[:, layout.n_continuous + column] + leaf.starts[element]).astype(int)
                predictions = (predicted[:, layout.n_continuous + column] + leaf.starts[element]).astype(int)
                confusions.append({"name": name, **confusion_matrix(targets, predictions, weights)})
    return {"split": "validation" if has_validation_data else "training", "errors": errors, "confusions": confusions}


def confusion_matrix(targets: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> dict[str, Any]:
    """The confusion matrix of the most frequent classes, as `counts[target][prediction]`.

    Beside it are the weighted `accuracy`, and that of always predicting the majority class (`commonest`).
    """
    classes, frequencies = np.unique([targets, predictions], return_counts=True)
    most_frequent = np.argsort(-frequencies, kind="stable")[:MAX_CONFUSION_MATRIX_SIZE]
    classes = np.sort(classes[most_frequent])
    predictions_by_target = [predictions[targets == target] for target in classes]
    return {
        "options": classes.tolist(),
        "counts": [[int((predicted == label).sum()) for label in classes] for predicted in predictions_by_target],
        "accuracy": float(np.average(targets == predictions, weights=weights)),
        "commonest": float(np.bincount(targets - targets.min(), weights).max() / weights.sum()),
    }


def _find_saturation(dataset: OfflineDataset) -> np.ndarray | None:
    """Flag the actions at a bound, which the loss treats as censored. Otherwise the clone would fall short of it."""
    saturation = np.zeros((len(dataset.weights), dataset.action_layout.n_continuous), np.int8)
    for leaf, values in zip(dataset.action_layout.leaves, dataset.actions, strict=True):
        if leaf.is_continuous:
            side = (values >= leaf.space.high).astype(np.int8) - (values <= leaf.space.low)
            saturation[:, leaf.columns] = side.reshape(len(saturation), -1)
    return saturation if saturation.any() else None


def _deterministic_actions(policy: Policy, examples: Examples, indices: np.ndarray) -> np.ndarray:
    """The policy's most likely action for each of those examples, flat and not yet mapped to the bounds."""
    spec = policy.spec
    outputs = [mlp_outputs(spec, policy.weights, "actor", batch) for batch in _embed(policy, examples, indices)]
    masks = None if examples.masks is None else examples.masks[indices]
    return distributions.select_actions(spec.action, np.concatenate(outputs), policy.weights[LOG_STD], masks, None)


def _embed(policy: Policy, examples: Examples, indices: np.ndarray) -> Iterator[np.ndarray]:
    """The input of the actor's MLP for those examples, in batches."""
    layer_sizes = policy.spec.sizes("actor")
    batches = _split_into_batches(indices, max(layer_sizes))
    if examples.chunks is None:
        return (policy.embed(examples.inputs(batch)) for batch in batches)

    embeddings = np.empty((len(examples.weights), layer_sizes[0]), np.float32)
    hidden_states = np.zeros((len(examples.chunks.lengths), policy.spec.memory), np.float32)
    examples.chunks.unroll(policy.embed, examples.inputs, hidden_states, embeddings)
    return (embeddings[batch] for batch in batches)


def _rms_error(
    leaf: Leaf, element: int, raw_targets: np.ndarray, raw_predictions: np.ndarray, weights: np.ndarray
) -> dict[str, float]:
    """The RMS `error` of one element of a Box, and its targets' standard deviation (`spread`), in the Box's units."""
    centres, radii = centre_and_radius(leaf)
    targets = raw_targets * radii[element] + centres[element]
    predictions = raw_predictions * radii[element] + centres[element]
    predictions = np.clip(predictions, leaf.space.low.flat[element], leaf.space.high.flat[element])

    def rms(values: np.ndarray) -> float:
        return float(np.sqrt(np.average(values**2, weights=weights)))

    return {"error": rms(predictions - targets), "spread": rms(targets - np.average(targets, weights=weights))}


def _split_into_batches(indices: np.ndarray, values_per_example: int) -> Iterator[np.ndarray]:
    batch_size = max(1, _MAX_VALUES_PER_BATCH // max(1, values_per_example))
    return (indices[start : start + batch_size] for start in range(0, len(indices), batch_size))
