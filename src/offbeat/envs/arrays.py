"""Vector environments that compute in torch or JAX: recognising their arrays, and converting them to and from NumPy."""

import sys
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv


class ArrayKind(NamedTuple):
    """What a simulator returns, and so what it gets its actions as."""

    library: Literal["torch", "jax"]
    device: str
    """As torch names it."""


def is_instance_of(value: Any, module: str, class_name: str) -> bool:
    """`isinstance` without an import: there can be no instance until the user's code has imported the module."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def array_kind(value: Any) -> ArrayKind | None:
    """None for anything but a torch or JAX array. Neither library is imported."""
    if is_instance_of(value, "torch", "Tensor"):
        return ArrayKind("torch", str(value.device))
    if is_instance_of(value, "jax", "Array"):
        device = min(value.devices(), key=lambda device: device.id)
        return ArrayKind("jax", f"cuda:{device.local_hardware_id}" if device.platform == "gpu" else device.platform)
    return None


def to_numpy(tree: Any) -> Any:
    """Convert the torch and JAX arrays in nested tuples and mappings, such as a TensorDict."""
    if (kind := array_kind(tree)) is not None:
        if kind.library == "jax":
            return np.array(tree)  # a copy, since a view would be read-only
        return (tree.float() if tree.is_floating_point() and tree.itemsize < 4 else tree).numpy(force=True)
    if isinstance(tree, Mapping):
        return {key: to_numpy(value) for key, value in tree.items()}
    return tuple(map(to_numpy, tree)) if isinstance(tree, tuple) else tree


def from_numpy(array: np.ndarray, kind: ArrayKind) -> Any:
    if kind.library == "torch":
        return sys.modules["torch"].as_tensor(array, device=kind.device)
    return sys.modules["jax"].numpy.asarray(array)  # JAX moves it to the device of the arrays that it meets


def keep_steps_during_resets(envs: VectorEnv) -> None:
    """Mend Gymnasium's JAX vector environment, which undoes every other copy's step whenever one copy resets.

    It writes the first states into its old state, rather than the next. So its old state is replaced with the next
    one, in the last call that needs both.
    """
    env: Any = envs.unwrapped
    if not is_instance_of(env, "gymnasium.envs.functional_jax_env", "FunctionalJaxVectorEnv") or hasattr(
        env, "is_mended"
    ):
        return
    transition_info = env.func_env.transition_info

    def advance(state: Any, action: Any, next_state: Any) -> Any:
        env.state = next_state
        return transition_info(state, action, next_state)

    env.func_env.transition_info, env.is_mended = advance, True
