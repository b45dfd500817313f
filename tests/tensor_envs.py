"""Simulators in torch, in each convention that those for GPUs use. All reuse their buffers, and refuse NumPy."""

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

CONVENTIONS = ["same_step", "next_step", "disabled", "maniskill", "no_final_obs"]


class Points(VectorEnv):
    """Steer a point to 0. Copy i times out after 5 + i steps, and an episode terminates beyond `limit`."""

    single_observation_space = spaces.Dict(
        actor=spaces.Box(-np.inf, np.inf, (1,)), critic=spaces.Box(-np.inf, np.inf, (2,))
    )

    def __init__(self, num_envs=4, convention="same_step", discrete=False, limit=1.5, fault=None, device="cpu"):
        self.num_envs, self.convention, self.discrete, self.limit, self.fault = (
            num_envs,
            convention,
            discrete,
            limit,
            fault,
        )
        self.single_action_space = spaces.Discrete(3, start=-1) if discrete else spaces.Box(0, 4, (1,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        modes = {"next_step": AutoresetMode.NEXT_STEP, "disabled": AutoresetMode.DISABLED}
        self.metadata = {}
        if convention != "maniskill":
            self.metadata["autoreset_mode"] = modes.get(convention, AutoresetMode.SAME_STEP)
        self.generator, self.lifetime = torch.Generator(device), 0
        self.state, self.rewards = torch.zeros(num_envs, 3, device=device), torch.zeros(num_envs, device=device)
        self.lengths = 5 + torch.arange(num_envs, device=device) % 8
        self.done = torch.zeros(num_envs, dtype=torch.bool, device=device)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self._restart(options["reset_mask"] if options else torch.ones_like(self.done))
        self.done.zero_()
        return self._observe(self.state), {}

    def step(self, actions):
        assert isinstance(actions, torch.Tensor) and actions.device == self.state.device
        self.lifetime += 1
        push = actions if self.discrete else actions[:, 0] / 2 - 1
        position, time, _ = self.state.T
        position += 0.4 * push
        time += 1
        self.rewards.copy_(-position.abs())
        terminated, truncated = position.abs() > self.limit, time >= self.lengths
        info = {"distance": position.abs(), "is_success": position.abs() < 0.3}
        if self.fault and self.lifetime == 7:
            (self.rewards if self.fault == "reward" else self.state[:, 2])[2] = torch.nan

        if self.convention == "next_step":
            self._restart(self.done)
            terminated, truncated = terminated & ~self.done, truncated & ~self.done
            self.done = terminated | truncated
        elif self.convention != "disabled":
            if key := {"same_step": "final_obs", "maniskill": "final_observation"}.get(self.convention):
                info[key] = self._observe(self.state.clone())
            self._restart(terminated | truncated)
        return self._observe(self.state), self.rewards, terminated, truncated, info

    def _restart(self, mask):
        first = 2 * torch.rand(self.state.shape, generator=self.generator, device=mask.device) - 1
        first[:, 1].zero_()
        self.state.copy_(torch.where(mask[:, None], first, self.state))

    def _observe(self, state):
        return {"actor": state[:, :1], "critic": state[:, 1:]}


def rsl_rl_points(num_envs=4, final_obs=False, device="cpu"):
    """`Points` behind rsl_rl's own class, with only what that requires: no `reset`, `seed` or `close`."""
    from rsl_rl.env import VecEnv
    from tensordict import TensorDict

    class Wrapped(VecEnv):
        def __init__(self):
            self.points = Points(num_envs, device=device)
            self.points.generator = None  # the global one, as Isaac Lab's tasks use
            self.points.reset()
            self.num_envs, self.num_actions, self.device, self.cfg, self.clip_actions = num_envs, 1, device, {}, 1.0
            self.max_episode_length, self.episode_length_buf = self.points.lengths, self.points.state[:, 1]

        def get_observations(self):
            return TensorDict(self.points._observe(self.points.state), [num_envs])

        def step(self, actions):
            _, rewards, terminated, truncated, info = self.points.step(2 * actions + 2)
            extras = {"time_outs": truncated & ~terminated, "log": {"/distance": info["distance"].mean()}}
            if final_obs:
                extras["final_obs"] = TensorDict(info["final_obs"], [num_envs])
            return self.get_observations(), rewards, (terminated | truncated).long(), extras

    return Wrapped()
