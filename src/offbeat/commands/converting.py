"""`from_sb3`: a live model of Stable-Baselines3's as a policy with the same actions."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space

from offbeat import storage
from offbeat.errors import InputError
from offbeat.policies.policy import Policy
from offbeat.policies.stable_baselines import convert_model
from offbeat.runs.creation import claim_folder
from offbeat.runs.folder import RunFolder

_CHECKED_OBSERVATIONS = 256


class StoredPolicy(Policy):
    """A policy that can also stand for its file, as in `init=`."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)


def from_sb3(model: Any, vec_normalize: Any = None, *, out: str | os.PathLike | None = None) -> StoredPolicy:
    """Save a PPO or SAC model with an MLP as a policy, and return that. Its deterministic actions are the model's.

    Args:
        model: the live model. A saved one is a pickle, so load it yourself.
        vec_normalize: the `VecNormalize` that it was trained under. By default, that of the model's environment.
        out: a new .safetensors file, or a new or empty folder. By default, a new folder under `runs/`.
    """
    if isinstance(model, str | os.PathLike) or not hasattr(model, "get_vec_normalize_env"):
        raise InputError(
            f"{model!r:.80} is no model of Stable-Baselines3's. Give a live one, such as PPO.load returns."
        )
    vec_normalize = model.get_vec_normalize_env() if vec_normalize is None else vec_normalize
    converted = convert_model(model, vec_normalize)
    policy = StoredPolicy(converted.spec, converted.weights, converted.normaliser, value_scale=converted.value_scale)
    _check_same_actions(policy, model, vec_normalize)

    provenance = {"steps": int(model.num_timesteps), "converted_from": f"Stable-Baselines3's {type(model).__name__}"}
    if out is not None and Path(out).suffix == ".safetensors":
        policy.path = storage.output_path(out, "out")
        if policy.path.exists():
            raise InputError(f"{policy.path} exists, and a policy is never overwritten. Choose another out.")
        policy.save(policy.path, provenance)
    else:
        with claim_folder(out, "from-sb3") as folder:
            policy.path = RunFolder(folder).policy
            policy.save(policy.path, provenance)
    return policy


def _check_same_actions(policy: Policy, model: Any, vec_normalize: Any) -> None:
    """A subclass may compute its actions in a way that its layers do not show."""
    space, layout, normaliser = (
        batch_space(policy.observation_space, _CHECKED_OBSERVATIONS),
        policy.spec.obs,
        policy.normaliser,
    )
    space.seed(0)
    leaves, rng = layout.split(space.sample()), np.random.default_rng(0)
    for index, leaf in enumerate(layout.leaves):
        if leaf.is_continuous and leaf.dtype.kind == "f":  # its bounds may be far wider than what it was trained on
            values = rng.standard_normal((_CHECKED_OBSERVATIONS, int(np.prod(leaf.shape))))
            if normaliser is not None:
                values = normaliser.mean[leaf.columns] + np.sqrt(normaliser.var[leaf.columns]) * values
            leaves[index] = values.reshape(-1, *leaf.shape).clip(leaf.space.low, leaf.space.high).astype(leaf.dtype)
    obs = layout.join(leaves)

    theirs = model.predict(obs if vec_normalize is None else vec_normalize.normalize_obs(obs), deterministic=True)[0]
    ours = policy.act_batch(obs)[0]
    is_same = np.isclose(ours, theirs.reshape(ours.shape), rtol=1e-3, atol=1e-3 * np.abs(theirs).max())
    if is_same.mean() < 0.98:  # rounding may break a near tie between two options
        raise InputError(
            "The model's layers do not reproduce its actions, so it has parts of its own. Wrap its predict in a "
            "controller, record that, and clone the recording."
        )
