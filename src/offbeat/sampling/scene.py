"""Environments as a policy sees them: through its senses, and with their action masks."""

from collections.abc import Callable

import numpy as np

from offbeat.envs.layout import Leaves
from offbeat.envs.masks import MASK_PLACES, MaskReader, first_dead_end, mask_reader
from offbeat.envs.stepping import Envs, Step
from offbeat.errors import InputError
from offbeat.policies.spec import PolicySpec

DEAD_END = "the action mask leaves no legal action"


class Unusable(Exception):
    def __init__(self, env: int, what: str) -> None:
        self.env, self.what = env, what


def required_masks(envs: Envs, env_name: str) -> MaskReader:
    if (reader := mask_reader(envs, env_name)) is None:
        raise InputError(f"The policy was trained with action masks, but {env_name} gives none in {MASK_PLACES}.")
    return reader


class Scene:
    """`seen` and `masks` are what to act on next, and `first` flags the episodes that begin there."""

    def __init__(self, envs: Envs, spec: PolicySpec, env_name: str) -> None:
        self._envs, self._senses = envs, spec.senses
        self._has_float_images = any(own.leaf.dtype.kind == "f" for own in spec.senses.pictures)
        obs = envs.reset()
        self._read_masks = required_masks(envs, env_name) if spec.uses_masks else None
        self.first, self.masks = np.ones(envs.count, bool), np.empty((0, 0), bool)
        self._arrive(obs, None)
        is_plain = spec.senses.is_identity and not (spec.uses_masks or spec.memory)
        self.step: Callable[[Leaves], Step] = envs.step if is_plain else self._step
        """Its observations are what is seen. Where nothing else is needed, it keeps no attribute up to date."""

    def _step(self, actions: Leaves) -> Step:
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
        if self._read_masks is not None:
            self.masks = self._read_masks(obs)
            if (env := first_dead_end(self._envs.action_layout, self.masks)) is not None:
                raise Unusable(env, DEAD_END)

    def _see(self, obs: Leaves, earlier: Leaves | None, first: np.ndarray, first_env: int = 0) -> Leaves:
        # Bytes cannot hold a NaN, so it would be lost.
        if self._has_float_images and (fault := self._envs.obs_layout.first_fault(obs)):
            raise Unusable(first_env + fault[0], fault[1])
        return self._senses.see(obs, earlier, first)
