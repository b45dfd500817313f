"""The Python side of the Numba MLP: its flat buffers, and the actor that samplers run."""

import math
from collections.abc import Mapping

import numpy as np

from offbeat.envs.layout import Leaves
from offbeat.errors import RunError
from offbeat.policies import kernels
from offbeat.policies.policy import embed_step
from offbeat.policies.preprocessing import FEATURE_CLIP, RunningMeanStd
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
    """Each parameter, by name, as a view of the flat buffer. The buffer holds weight matrices transposed."""
    views, start = {}, 0
    for name, shape in shapes.items():
        end = start + math.prod(shape)
        views[name] = buffer[start:end].reshape(shape[::-1]).T
        start = end
    return views


class CompiledActor:
    """Samples raw actions and their log-probabilities, in about a microsecond each for a 64x64 MLP.

    If the policy has a trunk, torch runs that, and `memory` is its hidden state in each environment. `uses_blas` is
    faster for many environments, but its rounding depends on their number.
    """

    def __init__(self, spec: PolicySpec, n_envs: int, device: str = "cpu", *, uses_blas: bool = False) -> None:
        self._spec = spec
        self.memory = np.zeros((n_envs, spec.memory), np.float32)
        self._flatten = spec.preprocessor.vectors.flatten
        self._normaliser: RunningMeanStd | None = None
        self._trunk = None
        if spec.has_trunk:
            from offbeat.policies.trunk import Embedder

            self._trunk = Embedder(spec, device=device)

        shapes, sizes = spec.shapes("actor"), spec.sizes("actor")
        params = aligned_zeros(parameter_count(shapes))
        self._views = named_views(params, shapes)

        # To the kernel, a trunk's embedding is an observation with only continuous columns.
        obs_offsets = np.array(sizes[:1]) if spec.has_trunk else spec.preprocessor.vectors.choice_offsets
        self._normalisation = np.tile([[0.0], [1.0], [np.inf]], obs_offsets[0])  # mean, scale and clip
        self._kernel_args = (
            params,
            np.array(sizes),
            kernels.ACTIVATIONS.index(spec.activation),
            self._normalisation,
            obs_offsets,
            spec.action.choice_offsets,
            uses_blas,
            aligned_zeros(sum(sizes) * kernels.CHUNK_SIZE if uses_blas else sum(sizes) + 16 * len(sizes)),
        )

    def load(self, weights: Tensors, normaliser: RunningMeanStd | None) -> None:
        """Act with these weights and this normaliser from now on."""
        for name, view in self._views.items():
            view[...] = weights[name]
        if self._trunk is not None:
            self._trunk.load(weights)
            self._normaliser = normaliser
        elif normaliser is not None:
            self._normalisation[0] = normaliser.mean
            self._normalisation[1] = normaliser.scale
            self._normalisation[2] = FEATURE_CLIP

    def sample(
        self, obs: Leaves, masks: np.ndarray, noise: np.ndarray, actions: np.ndarray, logp: np.ndarray, t: int
    ) -> bool:
        """Write `actions[t]` and `logp[t]` for the preprocessed `obs`, using `noise[t]`. False if `obs` is invalid."""
        if self._trunk is None:
            return kernels.sample(*self._kernel_args, *self._flatten(obs), masks, noise, actions, logp, t)

        vectors, n_envs = self._spec.preprocessor.vectors, len(self.memory)
        if vectors.first_invalid(obs[: len(vectors.leaves)]):
            return False
        first = np.zeros(n_envs, bool)  # the sampler clears `memory` itself
        embedding, self.memory = embed_step(self._spec, self._trunk, self._normaliser, obs, self.memory, first)
        if not np.isfinite(embedding).all():
            raise RunError("The encoder gave a value that is not finite, for an observation that was.")
        continuous, discrete = embedding.astype(np.float64), np.empty((n_envs, 0), np.int64)
        return kernels.sample(*self._kernel_args, continuous, discrete, masks, noise, actions, logp, t)
