"""What a sampler is asked for, and what it hands back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from offbeat.envs.layout import Layout, Leaves
from offbeat.policies.normaliser import RunningMeanStd
from offbeat.storage import Tensors


@dataclass(frozen=True)
class RolloutRequest:
    """Act with these weights for T steps."""

    weights: Tensors
    normaliser: RunningMeanStd | None
    version: int
    """The number of updates behind the weights and the normaliser."""
    noise: np.ndarray
    """(T, N, action columns). The learner draws it, so that actions do not depend on who samples."""
    steps_before: int
    """The run's step count so far, for messages."""

    def share(self, envs: range) -> "RolloutRequest":
        return replace(self, noise=self.noise[:, envs.start : envs.stop].copy())


@dataclass(frozen=True)
class Rollout:
    """T steps of N environments. Arrays are (T, N, ...) unless they say otherwise."""

    obs: Leaves
    """(T + 1, N, ...), as the policy sees them, but not normalised. The last row is there to bootstrap from."""
    actions: np.ndarray
    """Raw: as sampled, before clipping."""
    logp_sampler: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray
    """False where the environment only reset. Such a row enters no loss and no statistic."""
    final_obs: Leaves
    """(episodes ended, ...): their true last observations, in the order of `done.nonzero()`."""
    success: np.ndarray
    """(episodes ended,): `info["is_success"]`, or NaN."""
    info: np.ndarray
    """(T, N, info keys), NaN where a key is absent."""
    version: int
    normaliser: RunningMeanStd | None
    masks: np.ndarray | None = None
    """(T, N, options): the legal actions, if the actor was restricted."""
    memory: np.ndarray | None = None
    """(N, ...): the actor's memory before the first step, if it has one."""
    restarted: tuple[int, ...] = ()
    """The environments that were lost and made anew, so that their episodes so far never ended."""

    @cached_property
    def done(self) -> np.ndarray:
        return self.terminated | self.truncated


class Sampler(Protocol):
    def submit(self, request: RolloutRequest) -> None: ...

    def collect(self) -> Rollout:
        """The answer to the oldest request."""

    def close(self) -> None: ...


def draw_noise(action: Layout, length: int, envs: int, rng: np.random.Generator) -> np.ndarray:
    """A standard normal for each Gaussian, then a uniform for each choice."""
    normal = rng.standard_normal((length, envs, action.n_continuous), np.float32)
    uniform = rng.random((length, envs, len(action.choice_sizes)), np.float32)
    return np.concatenate([normal, uniform], axis=2)


def side_by_side(parts: Sequence[Rollout]) -> Rollout:
    """Join the rollouts that several groups of environments made for one request."""

    def joined(field: str, axis: int = 1) -> np.ndarray:
        return np.concatenate([getattr(part, field) for part in parts], axis=axis)

    by_time = np.concatenate([part.done.nonzero()[0] for part in parts]).argsort(kind="stable")
    leaves = range(len(parts[0].obs))
    return Rollout(
        obs=[np.concatenate([part.obs[leaf] for part in parts], axis=1) for leaf in leaves],
        actions=joined("actions"),
        logp_sampler=joined("logp_sampler"),
        rewards=joined("rewards"),
        terminated=joined("terminated"),
        truncated=joined("truncated"),
        valid=joined("valid"),
        final_obs=[np.concatenate([part.final_obs[leaf] for part in parts])[by_time] for leaf in leaves],
        success=joined("success", axis=0)[by_time],
        info=joined("info"),
        version=parts[0].version,
        normaliser=parts[0].normaliser,
        masks=_joined_masks(parts),
        memory=None if parts[0].memory is None else joined("memory", axis=0),
    )


def _joined_masks(parts: Sequence[Rollout]) -> np.ndarray | None:
    """A group whose environments have given no mask yet allowed every action."""
    options = next((part.masks.shape[2] for part in parts if part.masks is not None), None)
    if options is None:
        return None
    masks = [np.ones((*part.valid.shape, options), bool) if part.masks is None else part.masks for part in parts]
    return np.concatenate(masks, axis=1)
