"""Collecting rollouts in the current process. Each worker and each Ray actor runs one such sampler."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from threadpoolctl import threadpool_limits

from offbeat.envs.calls import EnvCall
from offbeat.envs.layout import Leaves
from offbeat.envs.masks import final_mask, provides_masks
from offbeat.envs.sources import EnvSource, make_vec_env
from offbeat.envs.vec_env import NO_EPISODE_ENDS, EpisodeEnds, InvalidEnvValue, VecEnv, VecStep
from offbeat.envs.vector import VectorEnvAdapter
from offbeat.errors import RunError
from offbeat.policies.actions import ActionMap
from offbeat.policies.exploring import ExploringActor
from offbeat.policies.spec import PolicySpec
from offbeat.sampling.rollout import Rollout, RolloutRequest, concatenate_rollouts
from offbeat.sampling.sampler import EnvRange, Sampler
from offbeat.sampling.validation import check_observations, checked_masks, invalid_value_error, mask_reader_for
from offbeat.seeds import seeded_globals

if TYPE_CHECKING:
    from offbeat.policies.compiled import CompiledActor


@dataclass(frozen=True)
class SamplerSpec(EnvRange[RolloutRequest, Rollout]):
    """What one sampler runs: a range of the run's environments, and the policy's architecture."""

    source: EnvSource
    policy_spec: PolicySpec
    seed: int
    env_ids: range
    total_envs: int
    info_keys: tuple[str, ...] = ()
    agents: int = 1

    @property
    def encoder(self) -> Any:
        return self.policy_spec.encoder

    def start(self, device: str = "cpu") -> Sampler[RolloutRequest, Rollout]:
        source = replace(self.source, use_atari_wrapper=self.policy_spec.preprocessing.atari)
        return LocalSampler(replace(self, source=source), device)

    def join(self, parts: Sequence[Rollout]) -> Rollout:
        return concatenate_rollouts(parts)


class LocalSampler:
    """A `Sampler` that queues requests, and steps its environments when a rollout is collected."""

    def __init__(self, spec: SamplerSpec, device: str = "cpu") -> None:
        self._spec = spec
        self._action_map = ActionMap(spec.policy_spec.action)
        self._requests: deque[RolloutRequest] = deque()
        self._ready: deque[Rollout] = deque()
        self._steps_per_env = 0

        seed = spec.seed + spec.env_ids.start
        with contextlib.ExitStack() as stack:
            stack.enter_context(seeded_globals(seed))
            envs = make_vec_env(spec.source, len(spec.env_ids), seed, spec.info_keys)
            stack.callback(envs.close)
            self._apply = envs.apply
            is_one_large_batch = isinstance(envs, VectorEnvAdapter) and not spec.source.is_envpool and envs.count >= 64
            self._actor = _make_actor(spec.policy_spec, envs.count, device, uses_blas=is_one_large_batch)
            try:
                self._envs = TransformedEnv(envs, spec.policy_spec, spec.source.name)
            except InvalidEnvValue as error:
                raise self._invalid_value_error(0, error.env, error.description, steps_before=0) from None
            self._obs = self._envs.obs
            self.close = stack.pop_all().close

    def submit(self, request: RolloutRequest) -> None:
        self._requests.append(request)

    def collect(self) -> Rollout:
        return self._ready.popleft() if self._ready else self._serve_request()

    def apply(self, call: EnvCall) -> list[Any]:
        while self._requests:  # as a worker would have, so that their number changes nothing
            self._ready.append(self._serve_request())
        return self._apply(call)

    def _serve_request(self) -> Rollout:
        request = self._requests.popleft()
        self._actor.load(request.weights, request.normaliser)
        # NumPy resizes the images, and its idle BLAS threads would compete with torch's.
        has_images = bool(self._spec.policy_spec.preprocessor.image_fields)
        with threadpool_limits(1, "blas") if has_images else contextlib.nullcontext():
            rollout = self._roll_out(request)
        self._check_values(rollout, request.steps_before)
        self._steps_per_env += len(request.noise)
        return rollout

    def _roll_out(self, request: RolloutRequest) -> Rollout:
        noise, policy_spec, envs = request.noise, self._spec.policy_spec, self._envs
        obs_layout = policy_spec.preprocessor.output_layout
        n_steps, n_envs = shape = noise.shape[:2]

        observations = obs_layout.zeros(n_steps + 1, n_envs)
        actions = np.zeros_like(noise)
        logp = np.zeros(shape, np.float32)
        rewards = np.zeros(shape)
        terminated, truncated = np.zeros(shape, bool), np.zeros(shape, bool)
        valid = np.ones(shape, bool)
        info = np.zeros((*shape, len(self._spec.info_keys)))
        final_obs = [obs_layout.zeros(0)]
        success = [np.empty(0)]
        masks = next_masks = None
        initial_memory = self._actor.memory.copy() if policy_spec.memory else None

        # Looked up once, since this loop sets the speed of sampling.
        sample, to_env, step = self._actor.sample, self._action_map.to_env, envs.step
        obs = self._obs
        for t in range(n_steps + 1):
            for buffer, leaf in zip(observations, obs):  # noqa: B905 (runs at every step)
                buffer[t] = leaf
            # `sample` refuses an invalid observation before it can become an action. `_check_values` reports it.
            if t == n_steps or not sample(obs, envs.masks, noise, actions, logp, t):
                break
            if len(envs.masks):
                if masks is None:
                    masks = np.ones((*shape, policy_spec.action.options), bool)
                masks[t] = envs.masks

            try:
                obs, rewards[t], ends, idle, step_info, _ = step(to_env(actions[t]))
            except InvalidEnvValue as error:
                raise self._invalid_value_error(t + 1, error.env, error.description, request.steps_before) from None

            if envs.reads_next_masks and len(envs.masks):
                if next_masks is None:
                    next_masks = np.ones((*shape, policy_spec.action.options), bool)
                next_masks[t] = envs.next_masks
            if initial_memory is not None:
                self._actor.memory[envs.episode_starts] = 0
            if ends:
                terminated[t, ends.envs], truncated[t, ends.envs] = ends.terminated, ends.truncated
                final_obs.append(ends.final_obs)
                success.append(ends.success)
            if idle:
                valid[t, idle] = False
                rewards[t, idle] = 0
            if step_info is not None:
                info[t] = step_info

        self._obs = [buffer[-1] for buffer in observations]
        return Rollout(
            obs=observations,
            actions=actions,
            logp_sampler=logp,
            rewards=rewards,
            terminated=terminated,
            truncated=truncated,
            valid=valid,
            final_obs=[np.concatenate(leaves) for leaves in zip(*final_obs, strict=True)],
            success=np.concatenate(success),
            info=info,
            version=request.version,
            normaliser=request.normaliser,
            masks=masks,
            next_masks=next_masks,
            memory=initial_memory,
        )

    def _check_values(self, rollout: Rollout, steps_before: int) -> None:
        """Raise RunError for the earliest invalid observation or reward. One check per rollout keeps the loop fast."""
        layout = self._spec.policy_spec.preprocessor.vectors  # images are bytes, and come after these leaves
        n_leaves, n_envs = len(layout.leaves), rollout.rewards.shape[1]
        problems = []

        flat_obs = [leaf.reshape(-1, *leaf.shape[2:]) for leaf in rollout.obs[:n_leaves]]
        if invalid := layout.first_invalid(flat_obs):
            index, description = invalid
            t, env = divmod(index, n_envs)
            problems.append((t, env, description))
        if invalid := layout.first_invalid(rollout.final_obs[:n_leaves]):
            index, description = invalid
            t, env = np.argwhere(rollout.done)[index]
            problems.append((t + 1, env, f"the final {description}"))
        if not np.isfinite(rollout.rewards).all():
            t, env = np.argwhere(~np.isfinite(rollout.rewards))[0]
            problems.append((t + 1, env, f"reward is {rollout.rewards[t, env]}"))

        if problems:
            t, env, description = min(problems, key=lambda problem: problem[:2])
            raise self._invalid_value_error(t, env, description, steps_before)

    def _invalid_value_error(self, t: int, env: int, description: str, steps_before: int) -> RunError:
        """The error for a value that this sampler's environment `env` returned `t` steps into a rollout."""
        env_step = self._steps_per_env + t
        run_step = steps_before + t * self._spec.total_envs
        where = f"in environment {self._spec.env_ids[env]} at its step {env_step} (step {run_step} of the run)"
        return invalid_value_error(self._spec.source.name, description, where)


def _make_actor(spec: PolicySpec, n_envs: int, device: str, *, uses_blas: bool) -> "CompiledActor | ExploringActor":
    if spec.head != "gaussian":
        return ExploringActor(spec, n_envs, device)
    # Imported here, so that a parent can start its workers before it spends time on importing Numba.
    from offbeat.policies.compiled import CompiledActor

    return CompiledActor(spec, n_envs, device, uses_blas=uses_blas)


class TransformedEnv:
    """Wraps and resets a `VecEnv`, preprocesses its observations for a policy, and reads its action masks."""

    def __init__(self, envs: VecEnv, spec: PolicySpec, env_name: str) -> None:
        self._envs, self._preprocessor, self._env_name = envs, spec.preprocessor, env_name
        self._has_float_images = any(field.leaf.dtype.kind == "f" for field in spec.preprocessor.image_fields)
        raw_obs = envs.reset()
        self._read_masks = mask_reader_for(spec, envs, env_name)
        self._always_reads_masks = self._read_masks is not None and (
            provides_masks(envs) or envs.masks_from_method() is not None
        )

        self.episode_starts = np.ones(envs.count, bool)
        """True where the current observation is the first of an episode."""
        self.obs = self._preprocess(raw_obs, None, self.episode_starts)
        """The current observations, preprocessed."""
        self.masks = np.empty((0, 0), bool)
        """The current action masks, (envs, options). Empty until an environment first gives one."""
        self._update_masks(raw_obs)
        self.reads_next_masks = envs.reads_final_masks = spec.head == "q_values" and self._read_masks is not None
        self.next_masks = self.masks
        """With `reads_next_masks`, the latest step's row of `Rollout.next_masks`."""
        self._needs_masks = spec.needs_masks

        self.step: Callable[[Leaves], VecStep] = self._step_and_preprocess
        """For speed, it updates only `masks` if the policy has neither preprocessing nor memory."""
        if spec.preprocessor.is_identity and not spec.memory:
            self.step = envs.step if self._read_masks is None else self._step_and_read_masks

    def _step_and_read_masks(self, actions: Leaves) -> VecStep:
        step = self._envs.step(actions)
        if self._always_reads_masks or self._envs.may_have_info_mask:
            self._update_masks(step.obs, step.episode_ends)
        return step

    def _step_and_preprocess(self, actions: Leaves) -> VecStep:
        step = self._envs.step(actions)
        self.episode_starts = np.zeros(self._envs.count, bool)
        self.episode_starts[list(step.idle)] = self.episode_starts[step.episode_ends.envs] = True

        if ends := step.episode_ends:
            for end in ends if self._has_float_images else ():
                check_observations(self._envs.obs_layout, end.final_obs, end.env)
            previous, is_first = [leaf[ends.envs] for leaf in self.obs], np.zeros(len(ends), bool)
            ends = replace(ends, final_obs=self._preprocessor.process(ends.final_obs, previous, is_first))

        self.obs = self._preprocess(step.obs, self.obs, self.episode_starts)
        self._update_masks(step.obs, step.episode_ends)
        return step._replace(obs=self.obs, episode_ends=ends)

    def _update_masks(self, raw_obs: Leaves, episode_ends: EpisodeEnds = NO_EPISODE_ENDS) -> None:
        masks = checked_masks(self._read_masks, self._envs.action_layout, raw_obs)
        if masks is None:
            return
        self.masks = self.next_masks = masks
        if episode_ends and self.reads_next_masks:
            self.next_masks = masks.copy()
            for end in episode_ends:
                mask = final_mask(self._envs, end, self._env_name)
                # Where masks come in some states only, a state without one allows every action.
                allows_all = not self._needs_masks and end.final_mask is None
                self.next_masks[end.env] = allows_all if mask is None else mask

    def _preprocess(self, raw_obs: Leaves, previous: Leaves | None, episode_starts: np.ndarray) -> Leaves:
        if self._has_float_images:  # the conversion to bytes would hide a NaN
            check_observations(self._envs.obs_layout, raw_obs)
        return self._preprocessor.process(raw_obs, previous, episode_starts)
