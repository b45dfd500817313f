"""The sampler that steps environments in its own process. Workers run one each."""

import contextlib
import itertools
from collections import deque
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from offbeat.envs.sources import EnvSource, make_vec_env
from offbeat.envs.stepping import InvalidEnvValue
from offbeat.errors import RunError
from offbeat.policies.actions import ActionMap
from offbeat.policies.spec import PolicySpec
from offbeat.sampling.rollout import Rollout, RolloutRequest
from offbeat.sampling.transformed_env import TransformedEnv
from offbeat.sampling.validation import invalid_value_error
from offbeat.seeds import seeded_globals


@dataclass(frozen=True)
class SamplerSpec:
    """Some of a run's environments, and the policy to run in them."""

    source: EnvSource
    spec: PolicySpec
    seed: int
    """The seed of the run's environment 0."""
    envs: range
    total_envs: int
    info_keys: tuple[str, ...] = ()

    def split(self, count: int) -> list["SamplerSpec"]:
        cuts = [self.total_envs * index // count for index in range(count + 1)]
        return [replace(self, envs=range(first, last)) for first, last in itertools.pairwise(cuts)]


class LocalSampler:
    def __init__(self, assignment: SamplerSpec, device: str = "cpu") -> None:
        # Imported here, so that a parent can start its workers before it pays for Numba itself.
        from offbeat.policies.compiled import CompiledActor

        self._assignment = assignment
        self._action_map = ActionMap(assignment.spec.action)
        self._requests: deque[RolloutRequest] = deque()
        self._steps_taken = 0
        seed = assignment.seed + assignment.envs.start
        with contextlib.ExitStack() as stack:
            stack.enter_context(seeded_globals(seed))
            self._envs = make_vec_env(assignment.source, len(assignment.envs), seed, assignment.info_keys)
            stack.callback(self._envs.close)
            self._actor = CompiledActor(assignment.spec, self._envs.count, device)
            try:
                self._scene = TransformedEnv(self._envs, assignment.spec, assignment.source.name)
            except InvalidEnvValue as fault:
                raise self._unusable(0, fault.env, fault.what, 0) from None
            self._obs = self._scene.seen
            self.close = stack.pop_all().close

    def submit(self, request: RolloutRequest) -> None:
        self._requests.append(request)

    def collect(self) -> Rollout:
        request = self._requests.popleft()
        self._actor.load(request.weights, request.normaliser)
        # Images are scaled by NumPy, whose idle threads would spin against torch's.
        with (
            threadpool_limits(1, "blas")
            if self._assignment.spec.preprocessor.image_fields
            else contextlib.nullcontext()
        ):
            rollout = self._play(request)
        self._check(rollout, request.steps_before)
        self._steps_taken += len(request.noise)
        return rollout

    def _play(self, request: RolloutRequest) -> Rollout:
        noise, spec, scene = request.noise, self._assignment.spec, self._scene
        shape, layout = noise.shape[:2], spec.preprocessor.seen
        masks = None
        memory = self._actor.memory.copy() if spec.memory else None
        history = layout.zeros(shape[0] + 1, shape[1])
        actions, logp, rewards = np.zeros_like(noise), np.zeros(shape, np.float32), np.zeros(shape)
        terminated, truncated, valid = np.zeros(shape, bool), np.zeros(shape, bool), np.ones(shape, bool)
        info = np.zeros((*shape, len(self._assignment.info_keys)))
        final_obs, success = [layout.zeros(0)], []

        sample, to_env, step, obs = self._actor.sample, self._action_map.to_env, scene.step, self._obs
        for t in range(shape[0] + 1):
            for stored, leaf in zip(history, obs):  # noqa: B905 (runs at every step)
                stored[t] = leaf
            # An unusable observation stops here, before it can become an action. `_check` reports it.
            if t == shape[0] or not sample(obs, scene.masks, noise, actions, logp, t):
                break
            if len(scene.masks):
                masks = np.ones((*shape, spec.action.options), bool) if masks is None else masks
                masks[t] = scene.masks
            try:
                obs, rewards[t], endings, idle, step_info = step(to_env(actions[t]))
            except InvalidEnvValue as fault:
                raise self._unusable(t + 1, fault.env, fault.what, request.steps_before) from None
            if memory is not None:
                self._actor.memory[scene.first] = 0
            for ending in endings:
                terminated[t, ending.env], truncated[t, ending.env] = ending.terminated, ending.truncated
                final_obs.append(ending.final_obs)
                success.append(ending.success)
            if idle:
                valid[t, idle], rewards[t, idle] = False, 0
            if step_info is not None:
                info[t] = step_info
        self._obs = [stored[-1] for stored in history]
        return Rollout(
            obs=history,
            actions=actions,
            logp_sampler=logp,
            rewards=rewards,
            terminated=terminated,
            truncated=truncated,
            valid=valid,
            final_obs=[np.concatenate(leaves) for leaves in zip(*final_obs, strict=True)],
            success=np.array(success),
            info=info,
            version=request.version,
            normaliser=request.normaliser,
            masks=masks,
            memory=memory,
        )

    def _check(self, rollout: Rollout, steps_before: int) -> None:
        """Raise for the earliest value that no learner could use."""
        layout, count = self._assignment.spec.preprocessor.vectors, self._envs.count
        faults = []
        if fault := layout.first_invalid(
            [leaf.reshape(-1, *leaf.shape[2:]) for leaf in rollout.obs[: len(layout.leaves)]]
        ):
            faults.append((*divmod(fault[0], count), fault[1]))
        if fault := layout.first_invalid(rollout.final_obs[: len(layout.leaves)]):
            t, env = np.argwhere(rollout.done)[fault[0]]
            faults.append((t + 1, env, f"the final {fault[1]}"))
        if not np.isfinite(rollout.rewards).all():
            t, env = np.argwhere(~np.isfinite(rollout.rewards))[0]
            faults.append((t + 1, env, f"reward is {rollout.rewards[t, env]}"))
        if faults:
            t, env, what = min(faults, key=lambda fault: fault[:2])
            raise self._unusable(t, env, what, steps_before)

    def _unusable(self, t: int, env: int, what: str, steps_before: int) -> RunError:
        assignment = self._assignment
        env_step, run_step = self._steps_taken + t, steps_before + t * assignment.total_envs
        where = f"in environment {assignment.envs[env]} at its step {env_step} (step {run_step} of the run)"
        return invalid_value_error(assignment.source.name, what, where)
