"""The Python side of the compiled MLP: flat buffers, and the actor that samplers run."""

import math
from collections.abc import Mapping

import numpy as np

from offbeat.envs.layout import Leaves
from offbeat.policies import kernels
from offbeat.policies.normaliser import FEATURE_CLIP, Normaliser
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
    """Samples raw actions and their log-probabilities, in about a microsecond a row at 64x64."""

    def __init__(self, spec: PolicySpec) -> None:
        shapes, sizes = spec.shapes("actor"), spec.sizes("actor")
        params = aligned_zeros(parameter_count(shapes))
        self._views = named_views(params, shapes)
        self._standardise = np.tile([[0.0], [1.0], [np.inf]], spec.obs.n_continuous)
        self._flatten = spec.obs.flatten
        self._network = (
            params,
            np.array(sizes),
            spec.activation == "relu",
            self._standardise,
            spec.obs.choice_offsets,
            spec.action.choice_offsets,
            aligned_zeros(2, 16 * math.ceil(max(sizes) / 16)),
        )

    def load(self, weights: Tensors, normaliser: Normaliser | None) -> None:
        for name, view in self._views.items():
            view[...] = weights[name]
        if normaliser is not None:
            self._standardise[0], self._standardise[1] = normaliser.mean, normaliser.scale
            self._standardise[2] = FEATURE_CLIP

    def sample(self, obs: Leaves, noise: np.ndarray, actions: np.ndarray, logp: np.ndarray, t: int) -> bool:
        """Write `actions[t]` and `logp[t]` from `noise[t]`. False if an observation is unusable."""
        return kernels.sample(*self._network, *self._flatten(obs), noise, actions, logp, t)
