"""A trained MLP policy and its file. It needs NumPy alone."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from offbeat import storage
from offbeat.envs.layout import Layout, Leaves
from offbeat.errors import InputError
from offbeat.policies import heads
from offbeat.policies.actions import ActionMap, change_of_bounds
from offbeat.policies.checks import checked, checked_mask
from offbeat.policies.normaliser import Normaliser, features
from offbeat.policies.spec import LOG_STD, NETWORKS, Network, PolicySpec, with_actions_mapped
from offbeat.storage import Tensors

KIND = "actor_critic"

Play = Callable[[Leaves, np.ndarray], Leaves]
"""From a batch of observations, and a flag for each that begins an episode, to actions."""


class Policy:
    """Acts on observations as the environment gives them. Its normaliser is frozen.

    `value_scale` is None for a clone, whose critic was never trained.
    """

    def __init__(
        self,
        spec: PolicySpec,
        weights: Tensors,
        normaliser: Normaliser | None,
        *,
        value_scale: float | None = 1.0,
        metadata: Mapping[str, Any] | None = None,
        seed: int | np.random.Generator | None = None,
    ) -> None:
        self.spec, self.weights, self.normaliser, self.value_scale = spec, weights, normaliser, value_scale
        self.metadata = dict(metadata or {})
        self._action_map = ActionMap(spec.action)
        self._rng = np.random.default_rng(seed)

    @property
    def observation_space(self) -> Space:
        return self.spec.obs.space

    @property
    def action_space(self) -> Space:
        return self.spec.action.space

    @property
    def columns(self) -> tuple[str, ...]:
        """For a clone, the columns that make up an observation, in order."""
        return self.spec.obs_columns

    def reset(self) -> None:
        """Clear the memory between episodes. An MLP has none."""

    def act(self, obs: Any, deterministic: bool = True, *, mask: Any = None) -> Any:
        """An action that the environment accepts. `mask` flags the legal options of each choice."""
        leaves = checked(self.spec.obs, obs, batched=False)
        actions = self.act_on_leaves(leaves, deterministic, checked_mask(self.spec.action, mask, 1))
        return self.spec.action.unbatch(actions)[0]

    def act_batch(
        self, obs: Any, state: Any = None, *, first: Any = None, mask: Any = None, deterministic: bool = True
    ) -> tuple[Any, None]:
        """`(actions, state)` for a vector environment. An MLP has no state, and so no use for `first`."""
        leaves = checked(self.spec.obs, obs, batched=True)
        actions = self.act_on_leaves(leaves, deterministic, checked_mask(self.spec.action, mask, len(leaves[0])))
        return self.spec.action.join(actions), None

    def value(self, obs: Any) -> Any:
        """The expected discounted return, in the environment's units: a float, or an array for a batch."""
        if self.value_scale is None:
            raise InputError("A clone has no critic, and so no values. `offbeat train --init` trains one.")
        batched = self._is_batch(obs)
        values = self._outputs("critic", checked(self.spec.obs, obs, batched=batched))[:, 0] * self.value_scale
        return values if batched else float(values[0])

    def log_prob(self, obs: Any, action: Any, *, mask: Any = None) -> Any:
        """The log-probability of an action in the environment's form: a float, or an array for a batch.

        For a Box it is the density of the Gaussian before clipping, on the scale where the bounds are -1 and 1.
        """
        batched = self._is_batch(obs)
        outputs = self._outputs("actor", checked(self.spec.obs, obs, batched=batched))
        raw = self._action_map.to_raw(checked(self.spec.action, action, batched=batched))
        if len(raw) != len(outputs):
            raise InputError(f"There are {len(outputs)} observations but {len(raw)} actions.")
        logp = heads.log_prob(
            self.spec.action, outputs, self.weights[LOG_STD], raw, checked_mask(self.spec.action, mask, len(raw))
        )
        return logp if batched else float(logp[0])

    def fitted_to(self, obs: Layout, action: Layout, env_name: str) -> "Policy":
        """The same policy for these spaces, which may differ from its own only in bounds that it had to guess."""
        self.spec.check_fits(obs, action, env_name)
        if not self.spec.is_inferred:
            return self
        weights = with_actions_mapped(self.spec, self.weights, *change_of_bounds(self.spec.action, action))
        spec = replace(self.spec, obs=obs, action=action)
        return Policy(spec, weights, self.normaliser, value_scale=self.value_scale, seed=self._rng)

    def playing(self, obs: Layout, action: Layout, env_name: str, deterministic: bool) -> Play:
        own = self.fitted_to(obs, action, env_name)
        return lambda leaves, _first: own.act_on_leaves(leaves, deterministic)

    def save(self, path: Path, provenance: Mapping[str, Any]) -> None:
        """`provenance` says where in its run the policy comes from."""
        tensors = dict(self.weights)
        if self.normaliser is not None:
            tensors |= storage.prefixed("normaliser.", self.normaliser.tensors())
        header = {
            "kind": KIND,
            **self.spec.to_json(),
            "action_mapping": "scale_and_clip",
            "preprocessing": {},
            "value_scale": self.value_scale,
            "provenance": provenance,
            "metadata": self.metadata,
        }
        storage.save_tensors(path, tensors, header)

    def act_on_leaves(self, obs: Leaves, deterministic: bool, mask: np.ndarray | None = None) -> Leaves:
        rng = None if deterministic else self._rng
        raw = heads.choose(self.spec.action, self._outputs("actor", obs), self.weights[LOG_STD], mask, rng)
        return self._action_map.to_env(raw)

    def _outputs(self, network: Network, obs: Leaves) -> np.ndarray:
        inputs = features(self.spec.obs, self.normaliser, *self.spec.obs.flatten(obs))
        return mlp_outputs(self.spec, self.weights, network, inputs)

    def _is_batch(self, obs: Any) -> bool:
        try:
            return np.ndim(self.spec.obs.split(obs)[0]) > len(self.spec.obs.leaves[0].shape)
        except (LookupError, TypeError, ValueError):
            return False  # `checked` explains


def mlp_outputs(spec: PolicySpec, weights: Tensors, network: Network, inputs: np.ndarray) -> np.ndarray:
    x = inputs
    for layer in range(len(spec.hidden) + 1):
        if layer:
            x = np.tanh(x) if spec.activation == "tanh" else np.maximum(x, 0)
        x = x @ weights[f"{network}.layers.{layer}.weight"].T + weights[f"{network}.layers.{layer}.bias"]
    return x


def restore_policy(tensors: Tensors, header: dict[str, Any], seed: int | None, device: str = "cpu") -> Policy:
    """It acts in NumPy, whatever the device."""
    spec = PolicySpec.from_json(header)
    weights = {name: tensors[name].reshape(shape) for net in NETWORKS for name, shape in spec.shapes(net).items()}
    moments = storage.under("normaliser.", tensors)
    normaliser = Normaliser.from_tensors(moments) if moments else None
    return Policy(spec, weights, normaliser, value_scale=header["value_scale"], metadata=header["metadata"], seed=seed)
