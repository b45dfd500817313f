"""What a learner and its samplers exchange: a request goes out, and a rollout comes back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import safetensors.numpy

from offbeat.envs.layout import Layout, Leaves
from offbeat.policies.preprocessing import RunningMeanStd
from offbeat.ranks import Ranks
from offbeat.storage import Tensors


@dataclass(frozen=True)
class RolloutRequest:
    """Asks for T steps of N environments under the given weights."""

    weights: Tensors
    normaliser: RunningMeanStd | None
    version: int
    """The number of updates that produced the weights and the normaliser."""
    noise: np.ndarray
    """(T, N, action columns). The learner draws it, so that actions do not depend on the number of samplers."""
    steps_before: int
    """The run's step count at the start of the rollout."""
    first_env: int = 0
    """The environment that the first column of `noise` is for."""

    def for_envs(self, env_ids: range) -> "RolloutRequest":
        start = env_ids.start - self.first_env
        return replace(self, noise=self.noise[:, start : start + len(env_ids)].copy(), first_env=env_ids.start)


@dataclass(frozen=True)
class Rollout:
    """T steps of N environments. Arrays are (T, N, ...) unless stated otherwise."""

    obs: Leaves
    """(T + 1, N, ...), preprocessed but not normalised. The last step's are there to bootstrap from."""
    actions: np.ndarray
    """As sampled, before scaling and clipping to the environment's bounds."""
    logp_sampler: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray
    """False where the environment only reset. Such a step enters no loss and no statistic."""
    final_obs: Leaves
    """(finished episodes, ...): each one's last observation before the reset, in the order of `done.nonzero()`."""
    success: np.ndarray
    """(finished episodes,): `info["is_success"]`, or NaN."""
    info: np.ndarray
    """(T, N, info keys), with NaN for an absent key."""
    version: int
    normaliser: RunningMeanStd | None
    masks: np.ndarray | None = None
    """(T, N, options): the action masks, if any were applied."""
    next_masks: np.ndarray | None = None
    """(T, N, options), for DQN: those of the observations that followed. All false for a final one without a mask."""
    memory: np.ndarray | None = None
    """(N, ...): a recurrent actor's hidden state before the first step."""
    restarted: tuple[int, ...] = ()
    """The environments that were lost and replaced just before this rollout, abandoning their episodes."""
    costs: np.ndarray | None = None
    """Under a cost limit, the trainer moves them here from `info`."""
    of_all_ranks: "Rollout | None" = None
    """With several ranks, their rollouts side by side, but without observations or actions."""

    @property
    def outcomes(self) -> "Rollout":
        """The rewards, ends and info of all the run's environments."""
        return self.of_all_ranks or self

    @cached_property
    def done(self) -> np.ndarray:
        return self.terminated | self.truncated

    def split_values(self, all_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From a value for each of `obs` and then of `final_obs` to those before and after each step, both (T, N)."""
        first_final = (len(self.valid) + 1) * self.valid.shape[1]
        values = all_values[:first_final].reshape(len(self.valid) + 1, -1)
        next_values = values[1:].copy()
        next_values[self.done] = all_values[first_final:]
        return values[:-1], next_values


def draw_noise(action: Layout, length: int, envs: int, rng: np.random.Generator) -> np.ndarray:
    """Noise (length, envs, action columns): a standard normal per continuous column, then a uniform per choice."""
    normal = rng.standard_normal((length, envs, action.n_continuous), np.float32)
    uniform = rng.random((length, envs, len(action.choice_sizes)), np.float32)
    return np.concatenate([normal, uniform], axis=2)


def concatenate_rollouts(parts: Sequence[Rollout]) -> Rollout:
    """Join several samplers' rollouts for one request along the environment axis."""

    def concatenate(field: str, axis: int = 1) -> np.ndarray:
        return np.concatenate([getattr(part, field) for part in parts], axis=axis)

    end_times = np.concatenate([part.done.nonzero()[0] for part in parts])
    episode_order = end_times.argsort(kind="stable")
    leaves, shapes = range(len(parts[0].obs)), [part.valid.shape for part in parts]
    return Rollout(
        obs=[np.concatenate([part.obs[leaf] for part in parts], axis=1) for leaf in leaves],
        actions=concatenate("actions"),
        logp_sampler=concatenate("logp_sampler"),
        rewards=concatenate("rewards"),
        terminated=concatenate("terminated"),
        truncated=concatenate("truncated"),
        valid=concatenate("valid"),
        final_obs=[np.concatenate([part.final_obs[leaf] for part in parts])[episode_order] for leaf in leaves],
        success=concatenate("success", axis=0)[episode_order],
        info=concatenate("info"),
        version=parts[0].version,
        normaliser=parts[0].normaliser,
        masks=join_masks([part.masks for part in parts], shapes),
        next_masks=join_masks([part.next_masks for part in parts], shapes),
        memory=None if parts[0].memory is None else concatenate("memory", axis=0),
    )


def with_outcomes_of_all_ranks(rollout: Rollout, ranks: Ranks) -> Rollout:
    """Fill in `of_all_ranks`. It costs a few bytes a step, and gives every rank the same episodes and counts."""
    if ranks.count == 1:
        return rollout
    names = ("rewards", "terminated", "truncated", "valid", "success", "info")
    messages = ranks.gather_bytes(safetensors.numpy.save({name: getattr(rollout, name) for name in names}))
    nothing = np.empty((len(rollout.valid), 0))
    bare = replace(rollout, obs=[], final_obs=[], actions=nothing, logp_sampler=nothing, masks=None, memory=None)
    parts = [replace(bare, **safetensors.numpy.load(message)) for message in messages]  # type: ignore[arg-type]
    return replace(rollout, of_all_ranks=concatenate_rollouts(parts))


def join_masks(given: Sequence[np.ndarray | None], shapes: Sequence[tuple[int, ...]]) -> np.ndarray | None:
    """Join samplers' masks, (..., envs, options), with these leading shapes. None allowed every action."""
    n_options = next((masks.shape[-1] for masks in given if masks is not None), None)
    if n_options is None:
        return None
    filled = [
        np.ones((*shape, n_options), bool) if masks is None else masks
        for shape, masks in zip(shapes, given, strict=True)
    ]
    return np.concatenate(filled, axis=-2)
