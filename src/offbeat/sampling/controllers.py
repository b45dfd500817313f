"""A user's own controller, standing where a policy would."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from offbeat.envs.layout import Layout, Leaves
from offbeat.errors import InputError, notify
from offbeat.policies.interface import BatchActor


@dataclass(frozen=True)
class Controller:
    """A function from an observation to an action, or a class whose instances are one or have `act`.

    A class is made anew for each episode, so that a controller with memory, such as a PID's, starts clean.
    """

    target: Any
    name: str
    needs_masks: ClassVar[bool] = False
    obeys_masks: ClassVar[bool] = False
    """It is given the observation alone."""

    def batch_actor(self, obs: Layout, action: Layout, env_name: str, deterministic: bool) -> BatchActor:
        deciders: dict[int, Callable[[Any], Any]] = {}
        has_clipped = False

        def play(leaves: Leaves, first: np.ndarray, _mask: np.ndarray | None) -> Leaves:
            nonlocal has_clipped
            deciders.update({env: self._fresh(len(first)) for env in np.flatnonzero(first).tolist()})
            seen = obs.unbatch([leaf.copy() for leaf in leaves])  # the controller may keep or change it
            answers = [self._checked(action, deciders[env](own), env_name) for env, own in enumerate(seen)]
            asked = [np.concatenate(values) for values in zip(*answers, strict=True)]
            legal = [
                values.clip(leaf.space.low, leaf.space.high) if leaf.is_continuous else values
                for leaf, values in zip(action.leaves, asked, strict=True)
            ]
            if not has_clipped and not all(map(np.allclose, asked, legal)):
                has_clipped = True
                notify(f"{self.name} left the bounds of {action.space}, so its actions are clipped to them.")
            return [
                (values if leaf.dtype.kind == "f" else np.rint(values)).astype(leaf.dtype)
                for leaf, values in zip(action.leaves, legal, strict=True)
            ]

        return play

    def _fresh(self, envs: int) -> Callable[[Any], Any]:
        own = self.target
        if inspect.isclass(own):
            self._check_call(own, "be made with no arguments")
            own = own()
        if callable(getattr(own, "reset", None)):
            if envs > 1 and own is self.target:
                raise InputError(f"{self.name} has one memory, but there are {envs} environments. Give its class.")
            own.reset()
        decide = getattr(own, "act", own)
        self._check_call(decide, "take one observation", None)
        return decide

    def _check_call(self, function: Any, what: str, *arguments: Any) -> None:
        try:
            inspect.signature(function).bind(*arguments)
        except TypeError as error:
            raise InputError(f"To act as a policy, {self.name} must {what}: {error}.") from None
        except ValueError:  # compiled, with no signature to check
            pass

    def _checked(self, layout: Layout, answer: Any, env_name: str) -> Leaves:
        try:
            leaves = layout.split_checked(answer, batched=False)
            if fault := layout.first_invalid(leaves):
                raise InputError(f"{fault[1]}.")
        except InputError as error:
            raise InputError(f"{self.name} returned {answer!r:.200}, which {env_name} cannot take: {error}") from None
        return leaves
