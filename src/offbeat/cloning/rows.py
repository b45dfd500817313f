"""Demonstrations as the network reads them, and how well a policy fits them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from offbeat.data.demos.episodes import TRAIN, VALIDATION
from offbeat.data.demos.frame_stack import FrameStackView
from offbeat.data.demos.reading import OfflineDataset
from offbeat.policies import heads
from offbeat.policies.actions import ActionMap, centre_and_radius
from offbeat.policies.inputs import NetworkInputs, SequenceChunks
from offbeat.policies.normaliser import RunningMeanStd, features
from offbeat.policies.policy import Policy, mlp_outputs
from offbeat.policies.spec import LOG_STD

_NUMBERS_A_CHUNK = 1 << 20
_MOST_OPTIONS_SHOWN = 20


@dataclass(frozen=True)
class Rows:
    features: np.ndarray
    stacked_view: FrameStackView
    chunks: SequenceChunks | None
    """For a policy with memory."""
    masks: np.ndarray | None
    actions: np.ndarray
    """Raw, with the continuous columns standardised, so that one rate suits actions in any unit."""
    clipped: np.ndarray | None
    """For each continuous column: 1 at its upper bound, -1 at its lower one, else 0. None if none is at a bound."""
    weights: np.ndarray
    train: np.ndarray
    validation: np.ndarray
    normaliser: RunningMeanStd | None
    action_scale: np.ndarray
    action_centre: np.ndarray

    def inputs(self, rows: np.ndarray) -> NetworkInputs:
        return NetworkInputs(
            self.features.take(rows, axis=0),
            self.stacked_view.images(rows) if self.stacked_view.preprocessor.image_fields else (),
        )


def fit_normaliser(demos: OfflineDataset, stacked_view: FrameStackView) -> RunningMeanStd:
    """On the training rows that count. A column that never changes in them is centred, but not scaled."""
    layout, rows = stacked_view.preprocessor.vectors, demos.rows(TRAIN)
    moments = RunningMeanStd.identity(layout.n_continuous)
    for part in _chunks(rows[demos.weights[rows] > 0], layout.width):
        moments = moments.updated(stacked_view.vectors(part)[0])
    is_constant = np.sqrt(moments.var) <= 1e-12 * np.abs(moments.mean)
    return RunningMeanStd(moments.mean, np.where(is_constant, 1.0, moments.var), moments.count)


def prepare(
    demos: OfflineDataset,
    stacked_view: FrameStackView,
    normaliser: RunningMeanStd | None,
    sequence_length: int | None,
    *,
    has_true_bounds: bool,
) -> Rows:
    layout, train = stacked_view.preprocessor.vectors, demos.rows(TRAIN)
    inputs = np.empty((len(demos.weights), layout.width), np.float32)
    for part in _chunks(np.arange(len(inputs)), layout.width):
        inputs[part] = features(layout, normaliser, *stacked_view.vectors(part))
    actions = ActionMap(demos.action_layout).to_raw(demos.actions)
    continuous = actions[:, : demos.action_layout.n_continuous]
    counted = continuous[train[demos.weights[train] > 0]]
    centre, scale = counted.mean(axis=0, dtype=np.float64), counted.std(axis=0, dtype=np.float64)
    scale = np.where(scale > 1e-6 * np.abs(centre), scale, 1.0)
    continuous -= centre
    continuous /= scale
    clipped = _at_bounds(demos) if has_true_bounds else None
    seen = inputs, stacked_view, stacked_view.chunks(sequence_length) if sequence_length else None, demos.masks
    return Rows(*seen, actions, clipped, demos.weights, train, demos.rows(VALIDATION), normaliser, scale, centre)


def _at_bounds(demos: OfflineDataset) -> np.ndarray | None:
    """The teacher wanted at least that much. Taking it for exactly that much would make a timid clone."""
    sides = np.zeros((len(demos.weights), demos.action_layout.n_continuous), np.int8)
    for leaf, values in zip(demos.action_layout.leaves, demos.actions, strict=True):
        if leaf.is_continuous:
            side = (values >= leaf.space.high).astype(np.int8) - (values <= leaf.space.low)
            sides[:, leaf.columns] = side.reshape(len(sides), -1)
    return sides if sides.any() else None


def fit_of(policy: Policy, rows: Rows, names: tuple[str, ...]) -> dict[str, Any]:
    """On the validation rows, by weight: each continuous column's error, and each choice's confusion matrix."""
    layout, judged = policy.spec.action, rows.validation if len(rows.validation) else rows.train
    outputs = np.concatenate(
        [mlp_outputs(policy.spec, policy.weights, "actor", own) for own in _embeddings(policy, rows, judged)]
    )
    chosen = heads.choose(
        layout, outputs, policy.weights[LOG_STD], None if rows.masks is None else rows.masks[judged], None
    )
    shown, weights, remaining = rows.actions[judged], rows.weights[judged].astype(np.float64), iter(names)
    errors, confusions = [], []
    for leaf in layout.leaves:
        for index, column in enumerate(range(leaf.columns.start, leaf.columns.stop)):
            name = next(remaining)
            if leaf.is_continuous:
                centre, radius = (values[index] for values in centre_and_radius(leaf))
                truth = (shown[:, column] * rows.action_scale[column] + rows.action_centre[column]) * radius + centre
                guess = np.clip(
                    chosen[:, column] * radius + centre, leaf.space.low.flat[index], leaf.space.high.flat[index]
                )
                deviations = guess - truth, truth - np.average(truth, weights=weights)
                error, spread = (float(np.sqrt(np.average(values**2, weights=weights))) for values in deviations)
                errors.append({"name": name, "error": error, "spread": spread})
            else:
                truth, guess = (own[:, layout.n_continuous + column] + leaf.starts[index] for own in (shown, chosen))
                confusions.append({"name": name, **confusion(truth.astype(int), guess.astype(int), weights)})
    return {"split": "validation" if len(rows.validation) else "training", "errors": errors, "confusions": confusions}


def _embeddings(policy: Policy, rows: Rows, judged: np.ndarray) -> Iterator[np.ndarray]:
    sizes = policy.spec.sizes("actor")
    if rows.chunks is None:
        return (policy.embed(rows.inputs(part)) for part in _chunks(judged, max(sizes)))
    embedding = np.empty((len(rows.weights), sizes[0]), np.float32)
    memory = np.zeros((len(rows.chunks.lengths), policy.spec.memory), np.float32)
    rows.chunks.unroll(policy.embed, rows.inputs, memory, embedding)
    return (embedding[part] for part in _chunks(judged, max(sizes)))


def confusion(truth: np.ndarray, guess: np.ndarray, weights: np.ndarray) -> dict[str, Any]:
    """Counts of rows, by the option shown and the one chosen, for the commonest options."""
    options, uses = np.unique([truth, guess], return_counts=True)
    options = np.sort(options[np.argsort(-uses, kind="stable")[:_MOST_OPTIONS_SHOWN]])
    chosen_for = [guess[truth == option] for option in options]
    return {
        "options": options.tolist(),
        "counts": [[int((guesses == option).sum()) for option in options] for guesses in chosen_for],
        "accuracy": float(np.average(truth == guess, weights=weights)),
        "commonest": float(np.bincount(truth - truth.min(), weights).max() / weights.sum()),
    }


def _chunks(rows: np.ndarray, width: int) -> Iterator[np.ndarray]:
    size = max(1, _NUMBERS_A_CHUNK // max(1, width))
    return (rows[first : first + size] for first in range(0, len(rows), size))
