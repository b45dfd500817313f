"""Hand-written controllers, adapted so that they can be evaluated and recorded like a policy."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from offbeat.envs.layout import Layout, Leaves
from offbeat.errors import InputError, notify
from offbeat.policies.actions import ActionMap
from offbeat.policies.distributions import sample_choices
from offbeat.policies.interface import BatchActor, LogpListener, parse_leaves

_SUM_TOLERANCE = 1e-3
ActFunction = Callable[[Any], Any]


@dataclass(frozen=True)
class Controller:
    """The user's function from an observation to an action, or a class whose instances are callable or have `act`.

    A class is instantiated for each episode, so that a controller with state, such as a PID controller, starts afresh.
    It is given only the observation, never a mask. For a discrete action it may return every option's probability.
    """

    target: Any
    name: str
    needs_masks: ClassVar[bool] = False
    obeys_masks: ClassVar[bool] = False

    @cached_property
    def has_state(self) -> bool:
        return inspect.isclass(self.target) or hasattr(self.target, "reset")

    @cached_property
    def has_one_memory(self) -> bool:
        """Whether it is an object with a state, which can therefore act in only one episode at a time."""
        return self.has_state and not inspect.isclass(self.target)

    def batch_actor(
        self, obs: Layout, action: Layout, env_name: str, deterministic: bool, on_logp: LogpListener | None = None
    ) -> BatchActor:
        """A function that calls the controller once for each environment, and clips its actions to the bounds."""
        act_by_env: dict[int, ActFunction] = {}
        has_warned_of_clipping = False

        def act_batch(obs_batch: Leaves, episode_starts: np.ndarray, _masks: np.ndarray | None) -> Leaves:
            nonlocal has_warned_of_clipping
            for env in np.flatnonzero(episode_starts).tolist():
                act_by_env[env] = self._start_episode(n_envs=len(episode_starts))

            observations = obs.unbatch(
                obs.with_names([leaf.copy() for leaf in obs_batch])
            )  # it may keep or change them
            answers = [act_by_env[env](observation) for env, observation in enumerate(observations)]
            if any(_is_distribution(action, answer) for answer in answers):
                uniform = np.random.random((len(answers), len(action.choice_sizes)))  # noqa: NPY002 (seeded by the caller)
                actions, logp = _sample(action, self._probabilities(action, answers, env_name), uniform)
                if on_logp is not None:
                    on_logp(logp)
                return actions

            actions = self._actions(action, answers, env_name)
            clipped = _clip_to_bounds(action, actions)
            if not has_warned_of_clipping and not all(map(np.allclose, actions, clipped)):
                has_warned_of_clipping = True
                notify(f"{self.name} left the bounds of {action.space}, so its actions are clipped to them.")
            return _cast_to_space(action, clipped)

        return act_batch

    def replay(self, observations: Iterable[tuple[Any, bool]], action: Layout, data_name: str) -> Leaves | np.ndarray:
        """Its unclipped actions for logged observations, or its (observations, options) probabilities.

        Each observation comes with whether it begins an episode.
        """
        act, answers = None, []
        for observation, is_first in observations:
            if act is None or (is_first and self.has_state):
                act = self._start_episode(n_envs=1)
            answer = act(observation)
            answers.append(answer if isinstance(answer, int | float | str) else copy.deepcopy(answer))
        if any(_is_distribution(action, answer) for answer in answers):
            return self._probabilities(action, answers, data_name)
        return self._actions(action, answers, data_name)

    def _actions(self, layout: Layout, answers: list[Any], env_name: str) -> Leaves:
        if not layout.leaves[0].path:
            with contextlib.suppress(InputError):  # all at once, which is far quicker
                return parse_leaves(layout, answers, batched=True)
        one_by_one = [self._split_action(layout, answer, env_name) for answer in answers]
        return [np.concatenate(values) for values in zip(*one_by_one, strict=True)]

    def _probabilities(self, layout: Layout, answers: list[Any], env_name: str) -> np.ndarray:
        """(answers, options). An answer that is a plain action has all the probability."""
        probabilities = np.zeros((len(answers), layout.options))
        for row, answer in zip(probabilities, answers, strict=True):
            if not _is_distribution(layout, answer):
                row[layout.flatten(self._split_action(layout, answer, env_name))[1][0] + layout.choice_offsets[:-1]] = 1
            elif isinstance(answer, Mapping):
                row[[layout.flatten(self._split_action(layout, key, env_name))[1].item() for key in answer]] = list(
                    answer.values()
                )
            else:
                row[:] = answer
        sums = np.add.reduceat(probabilities, layout.choice_offsets[:-1], axis=1)
        is_valid = (np.abs(sums - 1) <= _SUM_TOLERANCE).all(axis=1) & (probabilities >= 0).all(axis=1)
        if not is_valid.all():
            raise InputError(
                f"{self.name} returned {answers[is_valid.argmin()]!r:.200}, which is neither an action of "
                f"{layout.space} nor probabilities that add up to 1."
            )
        return probabilities / sums.repeat(layout.choice_sizes, axis=1)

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


def _is_distribution(layout: Layout, answer: Any) -> bool:
    """Whether a controller's answer is a number for each option, or a mapping from actions to numbers."""
    if layout.n_continuous or isinstance(answer, int | np.integer | str):
        return False
    if isinstance(answer, Mapping):
        return isinstance(layout.space, spaces.Discrete) and all(isinstance(value, Real) for value in answer.values())
    try:
        return np.asarray(answer, np.float64).shape == (layout.options,) and layout.options > len(layout.choice_sizes)
    except (TypeError, ValueError):
        return False


def _sample(layout: Layout, probabilities: np.ndarray, uniform: np.ndarray) -> tuple[Leaves, np.ndarray]:
    """Actions, and their log-probabilities."""
    choices = sample_choices(layout, probabilities, uniform)
    chosen = np.take_along_axis(probabilities, choices + layout.choice_offsets[:-1], axis=1)
    return ActionMap(layout).to_env(choices), np.log(chosen).sum(axis=1)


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
