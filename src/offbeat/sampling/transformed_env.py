"""Environments as a policy sees them: through its senses, and with their action masks."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from offbeat.envs.layout import Leaves
from offbeat.envs.masks import MASK_PLACES, MaskReader, mask_reader, provides_masks
from offbeat.envs.stepping import VecEnv, VecStep
from offbeat.errors import InputError
from offbeat.policies.spec import PolicySpec
from offbeat.sampling.validation import check_observations, checked_masks


class MaskUser(Protocol):
    """A policy, or its spec."""

    @property
    def obeys_masks(self) -> bool: ...

    @property
    def needs_masks(self) -> bool: ...


def masks_for(policy: MaskUser, envs: VecEnv, env_name: str) -> MaskReader | None:
    """The reader of the action masks that the policy obeys, in environments that have just been reset."""
    if policy.needs_masks and not provides_masks(envs):
        raise InputError(f"The policy was trained with action masks, but {env_name} gives none in {MASK_PLACES}.")
    return mask_reader(envs, env_name) if policy.obeys_masks else None


class TransformedEnv:
    """`seen` and `masks` are what to act on next, and `first` flags the episodes that begin there.

    `masks` has no rows until the environment first gives one.
    """

    def __init__(self, envs: VecEnv, spec: PolicySpec, env_name: str) -> None:
        self._envs, self._senses = envs, spec.preprocessor
        self._has_float_images = any(own.leaf.dtype.kind == "f" for own in spec.preprocessor.image_fields)
        obs = envs.reset()
        self._read_masks = masks_for(spec, envs, env_name)
        self.first, self.masks = np.ones(envs.count, bool), np.empty((0, 0), bool)
        self._arrive(obs, None)
        self.step: Callable[[Leaves], VecStep] = self._step
        """Its observations are what is seen. Where nothing else is needed, it keeps only `masks` up to date."""
        if spec.preprocessor.is_identity and not spec.memory:
            self.step = envs.step if self._read_masks is None else self._step_with_masks

    def _step_with_masks(self, actions: Leaves) -> VecStep:
        step = self._envs.step(actions)
        self._update_masks(step.obs)
        return step

    def _step(self, actions: Leaves) -> VecStep:
        step, earlier = self._envs.step(actions), self.seen
        self.first = np.zeros(self._envs.count, bool)
        self.first[[*step.idle, *(ending.env for ending in step.endings)]] = True
        endings = []
        for ending in step.endings:
            before = [leaf[ending.env, None] for leaf in earlier]
            endings.append(
                ending._replace(final_obs=self._see(ending.final_obs, before, np.zeros(1, bool), ending.env))
            )
        self._arrive(step.obs, earlier)
        return step._replace(obs=self.seen, endings=endings)

    def _arrive(self, obs: Leaves, earlier: Leaves | None) -> None:
        self.seen = self._see(obs, earlier, self.first)
        self._update_masks(obs)

    def _update_masks(self, obs: Leaves) -> None:
        if (masks := checked_masks(self._read_masks, self._envs.action_layout, obs)) is not None:
            self.masks = masks

    def _see(self, obs: Leaves, earlier: Leaves | None, first: np.ndarray, first_env: int = 0) -> Leaves:
        # Bytes cannot hold a NaN, so it would be lost.
        if self._has_float_images:
            check_observations(self._envs.obs_layout, obs, first_env)
        return self._senses.see(obs, earlier, first)
