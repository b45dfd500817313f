"""Stepping environments with actions that the learner chooses, one request for each step.

Dreamer acts in the learner, on its device and with its newest weights, so that no weights travel and the workers need
no torch. They run the simulator while the learner updates.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from offbeat.envs.calls import EnvCall
from offbeat.envs.layout import Leaves
from offbeat.envs.masks import mask_reader
from offbeat.envs.sources import EnvSource, make_vec_env
from offbeat.envs.vec_env import NO_EPISODE_ENDS, EpisodeEnds, InvalidEnvValue, VecStep
from offbeat.sampling.rollout import join_masks
from offbeat.sampling.sampler import EnvRange, Sampler
from offbeat.sampling.validation import check_observations, checked_masks, invalid_value_error, transition_rewards
from offbeat.seeds import seeded_globals


@dataclass(frozen=True)
class StepRequest:
    """Asks for one step of N environments. A sampler answers its first request by resetting them."""

    actions: Leaves
    steps_before: int
    """The run's step count."""

    def for_envs(self, env_ids: range) -> "StepRequest":
        return replace(self, actions=[leaf[env_ids.start : env_ids.stop] for leaf in self.actions])


@dataclass(frozen=True)
class CheckedStep:
    """A step whose values are all usable, with its observations preprocessed. After a reset, every one is idle."""

    step: VecStep
    masks: np.ndarray | None
    """The action masks that go with the step's observations, once an environment has given one."""
    restarted: tuple[int, ...] = ()
    """The environments that were lost and replaced, abandoning their episodes."""


@dataclass(frozen=True)
class StepperSpec(EnvRange[StepRequest, CheckedStep]):
    """A range of the run's environments, for a `LocalStepper`."""

    source: EnvSource
    seed: int
    env_ids: range
    preprocess: Callable[[Leaves], Leaves]
    """It must copy, since the simulator may overwrite its arrays."""
    obeys_masks: bool = True

    def start(self, device: str = "cpu") -> Sampler[StepRequest, CheckedStep]:
        return LocalStepper(self)

    def join(self, parts: Sequence[CheckedStep]) -> CheckedStep:
        steps = [part.step for part in parts]
        counts = [len(step.rewards) for step in steps]
        offsets = list(zip(steps, np.cumsum([0, *counts[:-1]]).tolist(), strict=True))
        joined = VecStep(
            obs=[np.concatenate(leaves) for leaves in zip(*(step.obs for step in steps), strict=True)],
            rewards=np.concatenate([step.rewards for step in steps]),
            episode_ends=EpisodeEnds.of(
                [end._replace(env=first + end.env) for step, first in offsets for end in step.episode_ends]
            ),
            idle=[first + env for step, first in offsets for env in step.idle],
            info=None,
        )
        return CheckedStep(joined, join_masks([part.masks for part in parts], [(count,) for count in counts]))


class LocalStepper:
    """A `Sampler` that steps its environments in this process, when the step is collected."""

    def __init__(self, spec: StepperSpec) -> None:
        self._spec = spec
        self._requests: deque[StepRequest] = deque()
        self._steps_per_env = 0
        self._is_reset = False

        seed = spec.seed + spec.env_ids.start
        with contextlib.ExitStack() as stack:
            stack.enter_context(seeded_globals(seed))
            self._envs = stack.enter_context(contextlib.closing(make_vec_env(spec.source, len(spec.env_ids), seed)))
            self.close = stack.pop_all().close

    def submit(self, request: StepRequest) -> None:
        self._requests.append(request)

    def collect(self) -> CheckedStep:
        actions, envs = self._requests.popleft().actions, self._envs
        try:
            step = self._step(actions) if self._is_reset else self._reset()
            rewards = transition_rewards(step).copy()
            ends = [end._replace(final_obs=self._preprocess(end.final_obs, end.env)) for end in step.episode_ends]
            checked = VecStep(self._preprocess(step.obs), rewards, EpisodeEnds.of(ends), list(step.idle), None)
            return CheckedStep(checked, checked_masks(self._read_masks, envs.action_layout, step.obs))
        except InvalidEnvValue as error:
            where = f"in environment {self._spec.env_ids.start + error.env} at its step {self._steps_per_env}"
            raise invalid_value_error(self._spec.source.name, error.description, where) from None

    def apply(self, call: EnvCall) -> list[Any]:
        return self._envs.apply(call)

    def _reset(self) -> VecStep:
        obs, self._is_reset = self._envs.reset(), True
        self._read_masks = mask_reader(self._envs, self._spec.source.name) if self._spec.obeys_masks else None
        return VecStep(obs, np.zeros(self._envs.count), NO_EPISODE_ENDS, range(self._envs.count), None)

    def _step(self, actions: Leaves) -> VecStep:
        self._steps_per_env += 1
        return self._envs.step(actions)

    def _preprocess(self, obs: Leaves, first_env: int = 0) -> Leaves:
        check_observations(self._envs.obs_layout, obs, first_env)
        return self._spec.preprocess(obs)
