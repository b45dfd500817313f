"""Hand-written controllers, adapted so that they can be evaluated and recorded like a policy."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from offbeat.envs.layout import Layout, Leaves
from offbeat.errors import InputError, notify
from offbeat.policies.interface import BatchActor

ActFunction = Callable[[Any], Any]


@dataclass(frozen=True)
class Controller:
    """The user's function from an observation to an action, or a class whose instances are callable or have `act`.

    A class is instantiated for each episode, so that a controller with state, such as a PID controller, starts afresh.
    It is given only the observation, never a mask.
    """

    target: Any
    name: str
    needs_masks: ClassVar[bool] = False
    obeys_masks: ClassVar[bool] = False

    def batch_actor(self, obs: Layout, action: Layout, env_name: str, deterministic: bool) -> BatchActor:
        """A function that calls the controller once for each environment, and clips its actions to the bounds."""
        act_by_env: dict[int, ActFunction] = {}
        has_warned_of_clipping = False

        def act_batch(obs_batch: Leaves, episode_starts: np.ndarray, _masks: np.ndarray | None) -> Leaves:
            nonlocal has_warned_of_clipping
            for env in np.flatnonzero(episode_starts).tolist():
                act_by_env[env] = self._start_episode(n_envs=len(episode_starts))

            observations = obs.unbatch([leaf.copy() for leaf in obs_batch])  # the controller may keep or change them
            actions_by_env = [
                self._split_action(action, act_by_env[env](observation), env_name)
                for env, observation in enumerate(observations)
            ]
            actions = [np.concatenate(values) for values in zip(*actions_by_env, strict=True)]

            clipped = _clip_to_bounds(action, actions)
            if not has_warned_of_clipping and not all(map(np.allclose, actions, clipped)):
                has_warned_of_clipping = True
                notify(f"{self.name} left the bounds of {action.space}, so its actions are clipped to them.")
            return _cast_to_space(action, clipped)

        return act_batch

    def _start_episode(self, n_envs: int) -> ActFunction:
        """Instantiate and reset the controller as needed, and return its function from observation to action."""
        controller = self.target
        if inspect.isclass(controller):
            self._check_signature(controller, args=(), requirement="be made with no arguments")
            controller = controller()

        if callable(getattr(controller, "reset", None)):
            if n_envs > 1 and controller is self.target:
                raise InputError(f"{self.name} has one memory, but there are {n_envs} environments. Give its class.")
            controller.reset()

        act = getattr(controller, "act", controller)
        self._check_signature(act, args=(None,), requirement="take one observation")
        return act

    def _check_signature(self, function: Any, args: tuple[Any, ...], requirement: str) -> None:
        try:
            inspect.signature(function).bind(*args)
        except TypeError as error:
            raise InputError(f"To act as a policy, {self.name} must {requirement}: {error}.") from None
        except ValueError:  # compiled, with no signature to check
            pass

    def _split_action(self, layout: Layout, action: Any, env_name: str) -> Leaves:
        """One action as a batch of 1. An action that does not fit the space raises InputError."""
        try:
            leaves = layout.split_checked(action, batched=False)
            if invalid := layout.first_invalid(leaves):
                _, description = invalid
                raise InputError(f"{description}.")
        except InputError as error:
            raise InputError(f"{self.name} returned {action!r:.200}, which {env_name} cannot take: {error}") from None
        return leaves


def _clip_to_bounds(layout: Layout, actions: Leaves) -> Leaves:
    return [
        values.clip(leaf.space.low, leaf.space.high) if leaf.is_continuous else values
        for leaf, values in zip(layout.leaves, actions, strict=True)
    ]


def _cast_to_space(layout: Layout, actions: Leaves) -> Leaves:
    return [
        (values if leaf.dtype.kind == "f" else np.rint(values)).astype(leaf.dtype)
        for leaf, values in zip(layout.leaves, actions, strict=True)
    ]
