"""`VecEnv`, the one interface through which every loop steps environments, whatever their autoreset mode."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from offbeat.envs.calls import EnvCall
from offbeat.envs.layout import Layout, Leaves
from offbeat.errors import RunError

MASK_KEY = "action_mask"
MASK_METHOD = "action_masks"


class InvalidEnvValue(RunError):
    """Environment number `env` returned a value that no learner can use. Loops catch this to add the step number."""

    def __init__(self, env: int, description: str, env_name: str = "The simulator") -> None:
        super().__init__(f"{env_name} returned an unusable value: {description}, in environment {env}.")
        self.env = env
        self.description = description


class EpisodeEnd(NamedTuple):
    """An episode that ended in environment number `env`."""

    env: int
    terminated: bool
    truncated: bool
    final_obs: Leaves
    """A copy of the last observation before the reset, with a batch axis of 1."""
    success: float
    """`info["is_success"]`, or NaN."""
    final_mask: Any = None
    """With `reads_final_masks`, the mask that `info` or `action_masks()` gave for `final_obs`, unchecked, if any."""


@dataclass(frozen=True, slots=True)
class EpisodeEnds:
    """The episodes that ended in one step, in order of their environments. Each field has an entry for each.

    Iterating gives them one by one, which a loop over thousands of environments cannot afford.
    """

    envs: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final_obs: Leaves
    success: np.ndarray
    final_masks: Sequence[Any]

    @staticmethod
    def of(ends: Sequence[EpisodeEnd]) -> "EpisodeEnds":
        if not ends:
            return NO_EPISODE_ENDS
        envs, terminated, truncated, final_obs, success, masks = zip(*ends, strict=True)
        leaves = [np.concatenate(parts) for parts in zip(*final_obs, strict=True)]
        return EpisodeEnds(np.array(envs), np.array(terminated), np.array(truncated), leaves, np.array(success), masks)

    def __len__(self) -> int:
        return len(self.envs)

    def __iter__(self) -> Iterator[EpisodeEnd]:
        for i, env in enumerate(self.envs.tolist()):
            flags, final_obs = (bool(self.terminated[i]), bool(self.truncated[i])), [x[i, None] for x in self.final_obs]
            yield EpisodeEnd(env, *flags, final_obs, float(self.success[i]), self.final_masks[i])


NO_EPISODE_ENDS = EpisodeEnds(np.empty(0, np.int64), np.empty(0, bool), np.empty(0, bool), [], np.empty(0), ())


class VecStep(NamedTuple):
    """The result of one step of every environment. The next step may overwrite its arrays."""

    obs: Leaves
    """The observations to act on next."""
    rewards: np.ndarray
    episode_ends: EpisodeEnds
    idle: Sequence[int]
    """The environments that ignored their action and reset, as in next-step autoreset. They made no transition."""
    info: np.ndarray | None
    """(envs, info keys), with NaN for an absent key. None if no keys were asked for."""
    ended_copies: Sequence[int] | None = None
    """With several agents, the copies that were reset. An agent's episode may end before its copy's does."""


class VecEnv(Protocol):
    """`count` environments that step together and reset themselves. Observations and actions are batched leaves."""

    count: int
    agents: int
    """The consecutive environments that are one copy's agents. It is 1, except for PettingZoo."""
    obs_layout: Layout
    action_layout: Layout
    may_have_info_mask: bool
    """False only while no `info` has held an action mask, so that a loop need not look for one at every step."""
    reads_final_masks: bool
    """False until the caller sets it. `action_masks()` is never called for a terminal state."""

    def reset(self) -> Leaves: ...

    def step(self, actions: Leaves) -> VecStep: ...

    def masks_from_info(self) -> Sequence[Any]:
        """Each environment's latest `info["action_mask"]`, unchecked, or None in its place."""

    def masks_from_method(self) -> Sequence[Any] | None:
        """What each environment's `action_masks()` returns, or None if there is no such method."""

    def pending_resets(self) -> Sequence[int]:
        """The environments that will be idle in the next step."""

    def apply(self, call: EnvCall) -> list[Any]:
        """Make the call on every copy, and return each one's result."""

    def render(self) -> tuple[Any, float]:
        """The first environment's RGB frame, or None, and its frames per second."""

    def close(self) -> None: ...
