"""Environments with a policy's observation preprocessing applied, and their action masks read."""

from collections.abc import Callable

import numpy as np

from offbeat.envs.layout import Leaves
from offbeat.envs.stepping import VecEnv, VecStep
from offbeat.policies.spec import PolicySpec
from offbeat.sampling.validation import check_observations, checked_masks, mask_reader_for


class TransformedEnv:
    """Wraps and resets a `VecEnv`, preprocesses its observations for a policy, and reads its action masks."""

    def __init__(self, envs: VecEnv, spec: PolicySpec, env_name: str) -> None:
        self._envs, self._preprocessor = envs, spec.preprocessor
        self._has_float_images = any(field.leaf.dtype.kind == "f" for field in spec.preprocessor.image_fields)
        raw_obs = envs.reset()
        self._read_masks = mask_reader_for(spec, envs, env_name)

        self.episode_starts = np.ones(envs.count, bool)
        """True where the current observation is the first of an episode."""
        self.seen = self._preprocess(raw_obs, None, self.episode_starts)
        """The current observations, preprocessed."""
        self.masks = np.empty((0, 0), bool)
        """The current action masks, (envs, options). Empty until an environment first gives one."""
        self._update_masks(raw_obs)

        self.step: Callable[[Leaves], VecStep] = self._step_and_preprocess
        """For speed, it updates only `masks` if the policy has neither preprocessing nor memory."""
        if spec.preprocessor.is_identity and not spec.memory:
            self.step = envs.step if self._read_masks is None else self._step_and_read_masks

    def _step_and_read_masks(self, actions: Leaves) -> VecStep:
        step = self._envs.step(actions)
        self._update_masks(step.obs)
        return step

    def _step_and_preprocess(self, actions: Leaves) -> VecStep:
        step = self._envs.step(actions)
        self.episode_starts = np.zeros(self._envs.count, bool)
        self.episode_starts[[*step.idle, *(end.env for end in step.endings)]] = True

        endings = []
        for end in step.endings:
            previous = [leaf[end.env, None] for leaf in self.seen]
            final_obs = self._preprocess(end.final_obs, previous, np.zeros(1, bool), first_env=end.env)
            endings.append(end._replace(final_obs=final_obs))

        self.seen = self._preprocess(step.obs, self.seen, self.episode_starts)
        self._update_masks(step.obs)
        return step._replace(obs=self.seen, endings=endings)

    def _update_masks(self, raw_obs: Leaves) -> None:
        if (masks := checked_masks(self._read_masks, self._envs.action_layout, raw_obs)) is not None:
            self.masks = masks

    def _preprocess(
        self, raw_obs: Leaves, previous: Leaves | None, episode_starts: np.ndarray, first_env: int = 0
    ) -> Leaves:
        if self._has_float_images:  # the conversion to bytes would hide a NaN
            check_observations(self._envs.obs_layout, raw_obs, first_env)
        return self._preprocessor.see(raw_obs, previous, episode_starts)
