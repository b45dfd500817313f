"""The Python side of the compiled MLP: flat buffers, and the actor that samplers run."""

import math
from collections.abc import Mapping

import numpy as np

from offbeat.envs.layout import Leaves
from offbeat.errors import RunError
from offbeat.policies import kernels
from offbeat.policies.normaliser import FEATURE_CLIP, RunningMeanStd
from offbeat.policies.policy import embed_step
from offbeat.policies.spec import PolicySpec
from offbeat.storage import Tensors

Shapes = Mapping[str, tuple[int, ...]]


def aligned_zeros(*shape: int) -> np.ndarray:
    """float32 zeros that start on a cache line, where vector loads are fastest."""
    size = math.prod(shape)
    buffer = np.zeros(size + 16, np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + size].reshape(shape)


def parameter_count(shapes: Shapes) -> int:
    return sum(math.prod(shape) for shape in shapes.values())


def named_views(buffer: np.ndarray, shapes: Shapes) -> Tensors:
    """Each parameter as a view of the flat buffer, which holds weights transposed."""
    views, start = {}, 0
    for name, shape in shapes.items():
        end = start + math.prod(shape)
        views[name] = buffer[start:end].reshape(shape[::-1]).T
        start = end
    return views


class CompiledActor:
    """Samples raw actions and their log-probabilities, in about a microsecond a row at 64x64.

    Where there is a trunk, torch runs it, and `memory` is its state in each environment.
    """

    def __init__(self, spec: PolicySpec, envs: int, device: str = "cpu") -> None:
        shapes, sizes = spec.shapes("actor"), spec.sizes("actor")
        params = aligned_zeros(parameter_count(shapes))
        self._views = named_views(params, shapes)
        self._spec, self._trunk, vectors = spec, None, spec.preprocessor.vectors
        self._normaliser: RunningMeanStd | None = None
        self.memory = np.zeros((envs, spec.memory), np.float32)
        if spec.has_trunk:
            from offbeat.policies.trunk import Embedder

            self._trunk = Embedder(spec, device=device)
        obs_offsets = np.array(sizes[:1]) if spec.has_trunk else vectors.choice_offsets
        self._standardise = np.tile([[0.0], [1.0], [np.inf]], obs_offsets[0])
        self._flatten = vectors.flatten
        self._network = (
            params,
            np.array(sizes),
            spec.activation == "relu",
            self._standardise,
            obs_offsets,
            spec.action.choice_offsets,
            aligned_zeros(2, 16 * math.ceil(max(sizes) / 16)),
        )

    def load(self, weights: Tensors, normaliser: RunningMeanStd | None) -> None:
        for name, view in self._views.items():
            view[...] = weights[name]
        if self._trunk is not None:
            self._trunk.load(weights)
            self._normaliser = normaliser
        elif normaliser is not None:
            self._standardise[0], self._standardise[1] = normaliser.mean, normaliser.scale
            self._standardise[2] = FEATURE_CLIP

    def sample(
        self, seen: Leaves, masks: np.ndarray, noise: np.ndarray, actions: np.ndarray, logp: np.ndarray, t: int
    ) -> bool:
        """Write `actions[t]` and `logp[t]` from `noise[t]`. False if an observation is unusable."""
        if self._trunk is None:
            return kernels.sample(*self._network, *self._flatten(seen), masks, noise, actions, logp, t)
        vectors, rows = self._spec.preprocessor.vectors, len(self.memory)
        if vectors.first_invalid(seen[: len(vectors.leaves)]):
            return False
        first = np.zeros(rows, bool)
        embedding, self.memory = embed_step(self._spec, self._trunk, self._normaliser, seen, self.memory, first)
        if not np.isfinite(embedding).all():
            raise RunError("The encoder gave a value that is not finite, for an observation that was.")
        no_choices = np.empty((rows, 0), np.int64)
        return kernels.sample(*self._network, embedding.astype(np.float64), no_choices, masks, noise, actions, logp, t)
