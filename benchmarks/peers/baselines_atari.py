"""Stable-Baselines3's PPO on Pong, with its own Atari wrappers and offbeat's network. Prints steps a second."""

import json
import sys
import time

import ale_py  # noqa: F401 (registers the games)
from stable_baselines3 import PPO
from stable_baselines3.common import vec_env
from stable_baselines3.common.env_util import make_atari_env

if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    games = make_atari_env(
        "ale_py:ALE/Pong-v5", job["envs"], 0, env_kwargs={"frameskip": 1}, vec_env_cls=getattr(vec_env, job["vector"])
    )
    settings = {"n_steps": job["rollout_steps"], "batch_size": job["minibatch_size"], "n_epochs": job["epochs"]}
    model = PPO("CnnPolicy", vec_env.VecFrameStack(games, 4), policy_kwargs={"net_arch": [64, 64]}, **settings)
    rollout = job["envs"] * job["rollout_steps"]
    model.learn(rollout)
    start = time.perf_counter()
    model.learn(3 * rollout, reset_num_timesteps=False)
    print(json.dumps({"rate": 3 * rollout / (time.perf_counter() - start)}))
