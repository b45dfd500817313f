"""Simulators that step all their copies at once."""

from typing import Any

import gymnasium as gym


def cartpoles(num_envs: int = 1024) -> gym.vector.VectorEnv:
    """Gymnasium's own, in NumPy."""
    return gym.make_vec("CartPole-v1", num_envs, vectorization_mode="vector_entry_point")


def mjlab_task(task: str = "Mjlab-Cartpole-Balance", num_envs: int = 64, device: str = "cpu") -> Any:
    """MuJoCo Warp, behind mjlab's own rsl_rl wrapper."""
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.rl import RslRlVecEnvWrapper
    from mjlab.tasks.registry import load_env_cfg

    config = load_env_cfg(task)
    config.scene.num_envs = num_envs
    return RslRlVecEnvWrapper(ManagerBasedRlEnv(config, device))
