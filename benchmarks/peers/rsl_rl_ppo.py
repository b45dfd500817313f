"""rsl_rl's PPO on the example quadrotors, in the peer's environment. Takes a JSON job and prints a JSON result."""

import json
import runpy
import sys
import time
from typing import Any

import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict


class Wrapped(VecEnv):
    """It sums the returns of the episodes that end, on the device."""

    def __init__(self, envs: Any) -> None:
        self.envs, self.num_envs, self.num_actions, self.device, self.cfg = envs, envs.num_envs, 4, envs.device, {}
        self.obs = TensorDict(envs.reset(seed=0)[0], [envs.num_envs])
        self.max_episode_length, self.episode_length_buf = 200, envs.steps
        self.returns, self.finished = torch.zeros_like(envs.steps), torch.zeros(2, device=envs.device)

    def get_observations(self) -> TensorDict:
        return self.obs

    def step(self, actions: torch.Tensor) -> tuple[TensorDict, torch.Tensor, torch.Tensor, dict[str, Any]]:
        obs, rewards, terminated, truncated, _ = self.envs.step(actions)
        self.obs, done, returns = TensorDict(obs, [self.num_envs]), terminated | truncated, self.returns + rewards
        self.returns, self.finished = returns * ~done, self.finished + torch.stack([returns * done, done]).sum(dim=1)
        return self.obs, rewards, done, {"time_outs": truncated & ~terminated}


def main(job: dict[str, Any]) -> None:
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    env = Wrapped(runpy.run_path(job["file"])["Quadrotors"](job["envs"], job["device"]))
    network = {"class_name": "MLPModel", "hidden_dims": job["hidden"], "activation": "elu", "obs_normalization": True}
    config = {
        "num_steps_per_env": job["rollout_steps"],
        "save_interval": 10**9,
        "obs_groups": {"actor": ["policy"], "critic": ["policy", "critic"]},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution", "init_std": job["std"]}},
        "critic": network,
        "algorithm": {"class_name": "PPO", **job["settings"]},
    }
    runner, rows = OnPolicyRunner(env, config, device=job["device"]), []

    def record(*_: Any) -> None:
        total, count = env.finished.tolist()
        env.finished = torch.zeros_like(env.finished)
        steps = (len(rows) + 1) * job["envs"] * job["rollout_steps"]
        rows.append({"steps": steps, "seconds": time.perf_counter() - start, "episodes": count, "total": total})

    runner.iteration_callbacks.append(record)
    start = time.perf_counter()
    runner.learn(job["updates"])
    print(json.dumps(rows))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
