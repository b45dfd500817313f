"""rejax's PPO on gymnax's own CartPole, all in JAX. Takes a JSON job and prints a JSON result."""

import json
import sys
import time
from typing import Any

import jax
from rejax import PPO


def main(job: dict[str, Any]) -> None:
    algorithm = PPO.create(
        env=job["env"],
        total_timesteps=job["steps"],
        eval_freq=job["steps"],
        skip_initial_evaluation=True,
        num_envs=job["envs"],
        num_steps=job["rollout_steps"],
        num_minibatches=job["envs"] * job["rollout_steps"] // job["minibatch_size"],
        num_epochs=job["epochs"],
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
    ).replace(eval_callback=lambda *_: ())
    key, start = jax.random.PRNGKey(job["seed"]), time.perf_counter()
    train = jax.jit(algorithm.train).lower(key).compile()
    compiled = time.perf_counter()
    jax.block_until_ready(train(key))
    print(json.dumps({"rate": job["steps"] / (time.perf_counter() - compiled), "compile_seconds": compiled - start}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
