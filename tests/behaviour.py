"""What a saved policy does, through the public interface alone."""

import numpy as np
from gymnasium import spaces

import offbeat

TEXTS = [f"{n:04b}".translate({48: "a", 49: "b"}) for n in range(16)]


def behaviour_of(path):
    """Sampled actions too, since a barely trained policy's likeliest one says little of its weights."""
    policy, rng = offbeat.load(path, seed=0), np.random.RandomState(0)  # whose stream NumPy keeps fixed
    space = getattr(policy, "observation_space", None)
    seen = TEXTS
    if isinstance(space, spaces.Box):
        seen = rng.uniform(space.low, space.high, (24, *space.shape)).astype(space.dtype)
    return [np.asarray(policy.act(obs, mode)).tolist() for mode in (True, False) for obs in seen]
