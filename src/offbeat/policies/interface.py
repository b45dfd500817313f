"""The methods that users call on every control policy, however it was trained, and the checks of their arguments."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np
from gymnasium import Space

from offbeat.envs.layout import Layout, Leaves, image_scales
from offbeat.envs.masks import first_row_without_legal_action, flat_mask, mask_from_obs
from offbeat.errors import InputError, notify

State = TypeVar("State")

BatchActor = Callable[[Leaves, np.ndarray, np.ndarray | None], Leaves]
"""From a batch of observations, a flag for each that begins an episode, and any action masks, to actions."""
LogpListener = Callable[[np.ndarray], None]
"""Is given the log-probabilities of each batch of actions, by an actor that knows them."""


class ControlPolicy(abc.ABC, Generic[State]):
    """Acts on observations as the environment gives them. A subclass supplies one batched `step`."""

    obeys_masks: bool
    """Whether it is to be given the environment's action masks, if there are any."""
    needs_masks: bool
    """Whether it was trained with masks from the first step, and so may act illegally without them."""
    reads_observed_masks: bool
    """Whether a mask inside the observation is obeyed when the caller gives none."""

    def __init__(self, obs: Layout, action: Layout, metadata: Mapping[str, Any] | None) -> None:
        self.metadata = dict(metadata or {})
        self._obs_layout, self._action_layout = obs, action
        self._state: State | None = None

    @abc.abstractmethod
    def step(
        self, obs: Leaves, state: State | None, first: np.ndarray, mask: np.ndarray | None, deterministic: bool
    ) -> tuple[Leaves, State | None]:
        """The actions for a batch of checked observations, and the recurrent state after them."""

    @abc.abstractmethod
    def accepts_state(self, state: object, batch_size: int) -> bool:
        """Whether `step` can go on from this state, for so many observations."""

    @abc.abstractmethod
    def for_spaces(self, obs: Layout, action: Layout, env_name: str) -> "ControlPolicy[State]":
        """The policy that acts in an environment with these spaces. Raises InputError if it cannot."""

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return self._obs_layout, self._action_layout

    @property
    def observation_space(self) -> Space:
        return self._obs_layout.space

    @property
    def action_space(self) -> Space:
        return self._action_layout.space

    def reset(self) -> None:
        """Clear any recurrent state and stacked frames. Call it before each episode."""
        self._state = None

    def act(self, obs: Any, deterministic: bool = True, *, mask: Any = None) -> Any:
        """An action that the environment accepts. `mask` flags the legal options of each discrete action."""
        leaves = parse_leaves(self._obs_layout, obs, batched=False)
        legal = self._legal_actions(leaves, mask)
        actions, self._state = self.step(leaves, self._state, np.zeros(1, bool), legal, deterministic)
        return self._action_layout.unbatch(self._action_layout.with_names(actions))[0]

    def act_batch(
        self, obs: Any, state: Any = None, *, first: Any = None, mask: Any = None, deterministic: bool = True
    ) -> tuple[Any, State | None]:
        """`(actions, state)` for a vector environment. `first` flags the observations that begin an episode.

        The state is None for a policy that has neither memory nor stacked frames.
        """
        leaves = parse_leaves(self._obs_layout, obs, batched=True)
        batch_size = len(leaves[0])
        if state is not None and not self.accepts_state(state, batch_size):
            raise InputError(f"state must be None, or what act_batch returned for {batch_size} observations.")
        legal = self._legal_actions(leaves, mask, may_be_final=True)
        actions, state = self.step(leaves, state, _parse_first(first, batch_size), legal, deterministic)
        return self._action_layout.join(self._action_layout.with_names(actions)), state

    def batch_actor(
        self, obs: Layout, action: Layout, env_name: str, deterministic: bool, on_logp: LogpListener | None = None
    ) -> BatchActor:
        """For evaluation, which has checked the observations itself. The actor keeps its own recurrent state."""
        policy, state = self.for_spaces(obs, action, env_name), None

        def act(leaves: Leaves, first: np.ndarray, mask: np.ndarray | None) -> Leaves:
            nonlocal state
            if on_logp is None:
                actions, state = policy.step(leaves, state, first, mask, deterministic)
                return actions
            actions, state, logp = policy.step_with_logp(leaves, state, first, mask, deterministic)
            if logp is not None:
                on_logp(logp)
            return actions

        return act

    def step_with_logp(
        self, obs: Leaves, state: State | None, first: np.ndarray, mask: np.ndarray | None, deterministic: bool
    ) -> tuple[Leaves, State | None, np.ndarray | None]:
        """`step`, and the actions' log-probabilities if they are known. A deterministic Box action has no density."""
        is_certain = deterministic and not self._action_layout.n_continuous
        return *self.step(obs, state, first, mask, deterministic), np.zeros(len(first)) if is_certain else None

    def _legal_actions(self, obs: Leaves, mask: Any, *, may_be_final: bool = False) -> np.ndarray | None:
        """The action mask to obey: the caller's, or else the observation's."""
        layout = self._action_layout
        if mask is None and self.reads_observed_masks:
            observed = mask_from_obs(self._obs_layout, obs, layout)
            if observed is not None and observed.shape[1] == layout.options:
                mask = observed
                # A vector environment asks for an action on a final observation too, where none need be legal.
                while may_be_final and (row := first_row_without_legal_action(layout, mask)) is not None:
                    mask[row] = True
        if mask is None and self.needs_masks:
            notify("This policy was trained with action masks. Without mask= it may choose an illegal action.")
        return _parse_mask(layout, mask, len(obs[0]))


def check_spaces(
    policy_layouts: tuple[Layout, Layout], env_layouts: tuple[Layout, Layout], env_name: str, is_inferred: bool = False
) -> None:
    """Raise InputError unless a policy's (observation, action) layouts fit an environment's.

    `is_inferred` says that the policy's were guessed from data, so that their bounds may differ.
    """
    for policy_layout, env_layout in zip(policy_layouts, env_layouts, strict=True):
        has_same_form = policy_layout.signature == env_layout.signature
        if not (has_same_form and (is_inferred or _same_bounds(policy_layout, env_layout))):
            fix = "Train it again with --env." if is_inferred else "Give an environment with the same spaces."
            raise InputError(
                f"The policy's {policy_layout.role} space is {policy_layout.space}, but {env_name} has "
                f"{env_layout.space}. {fix}"
            )


def parse_leaves(layout: Layout, tree: Any, *, batched: bool) -> Leaves:
    """Split the caller's observation or action into a batch of leaves. Raise InputError if it is invalid."""
    leaves = layout.split_checked(tree, batched=batched)
    if fault := layout.first_invalid(leaves):
        row, problem = fault
        raise InputError(f"{problem}, in row {row}." if batched else f"{problem}.")
    return leaves


def _parse_mask(layout: Layout, mask: Any, batch_size: int) -> np.ndarray | None:
    """The caller's mask as a (batch size, options) array, true where an action is legal."""
    if mask is None:
        return None
    options = layout.options
    flags = flat_mask(layout, mask)
    if flags.dtype.kind not in "biuf" or not ((flags == 0) | (flags == 1)).all():
        raise InputError(f"The mask is {mask!r:.120}, but must hold a flag for each option, true where it is legal.")
    legal = flags.astype(bool)
    if not options or legal.shape not in ((options,), (batch_size, options)):
        raise InputError(f"The mask has shape {legal.shape}, but {layout.space} has {options} options.")
    legal = np.broadcast_to(legal, (batch_size, options))
    if (row := first_row_without_legal_action(layout, legal)) is not None:
        raise InputError(f"The mask leaves no legal action in row {row}.")
    return legal


def _parse_first(first: Any, batch_size: int) -> np.ndarray:
    flags = np.zeros(batch_size, bool) if first is None else np.asarray(first, bool)
    if flags.shape != (batch_size,):
        raise InputError(f"There are {batch_size} observations, but first has shape {flags.shape}.")
    return flags


def _same_bounds(first: Layout, second: Layout) -> bool:
    """Whether the bounds that matter agree: all of an action's, but only an observation's images and their ranges."""
    if first.role == "observation":
        return image_scales(first) == image_scales(second)
    boxes = [(a.space, b.space) for a, b in zip(first.leaves, second.leaves, strict=True) if a.is_continuous]
    return all(np.allclose([a.low, a.high], [b.low, b.high], rtol=1e-6, atol=0) for a, b in boxes)
