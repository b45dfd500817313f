"""A PPO or cloned policy, and its file. Unless it has a trunk, it needs NumPy alone."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offbeat import storage
from offbeat.envs.layout import Layout, Leaves
from offbeat.errors import InputError
from offbeat.policies import heads
from offbeat.policies.actions import ActionMap, change_of_bounds
from offbeat.policies.inputs import Embed, NetworkInputs
from offbeat.policies.interface import ControlPolicy, checked_values
from offbeat.policies.normaliser import RunningMeanStd, features
from offbeat.policies.spec import LOG_STD, NETWORKS, TRUNK, Network, PolicySpec, with_actions_mapped
from offbeat.storage import Tensors

KIND = "actor_critic"


class State(NamedTuple):
    """What a batch of episodes has left behind."""

    seen: Leaves
    memory: np.ndarray


class Policy(ControlPolicy[State]):
    """An actor and a critic, with a frozen observation normaliser.

    `value_scale` is None for a clone, whose critic was never trained.
    """

    def __init__(
        self,
        spec: PolicySpec,
        weights: Tensors,
        normaliser: RunningMeanStd | None,
        *,
        value_scale: float | None = 1.0,
        metadata: Mapping[str, Any] | None = None,
        seed: int | np.random.Generator | None = None,
        device: str = "cpu",
    ) -> None:
        super().__init__(spec.obs, spec.action, metadata)
        self.spec, self.weights, self.normaliser, self.value_scale = spec, weights, normaliser, value_scale
        self.obeys_masks, self.needs_masks = spec.obeys_masks, spec.needs_masks
        self.reads_observed_masks = spec.uses_masks
        self._action_map = ActionMap(spec.action)
        self._rng, self._device = np.random.default_rng(seed), device

    @cached_property
    def embed(self) -> Embed:
        return make_embedder(self.spec, self.weights, self._device)

    @property
    def columns(self) -> tuple[str, ...]:
        """For a clone, the columns that make up an observation, in order."""
        return self.spec.obs_columns

    def value(self, obs: Any) -> Any:
        """The expected discounted return, in the environment's units: a float, or an array for a batch."""
        if self.value_scale is None:
            raise InputError("A clone has no critic, and so no values. `offbeat train --init` trains one.")
        batched = self._is_batch(obs)
        values = self._outputs("critic", checked_values(self.spec.obs, obs, batched=batched))[:, 0] * self.value_scale
        return values if batched else float(values[0])

    def log_prob(self, obs: Any, action: Any, *, mask: Any = None) -> Any:
        """The log-probability of an action in the environment's form: a float, or an array for a batch.

        For a Box it is the density of the Gaussian before clipping, on the scale where the bounds are -1 and 1.
        """
        batched = self._is_batch(obs)
        leaves = checked_values(self.spec.obs, obs, batched=batched)
        outputs = self._outputs("actor", leaves)
        raw = self._action_map.to_raw(checked_values(self.spec.action, action, batched=batched))
        if len(raw) != len(outputs):
            raise InputError(f"There are {len(outputs)} observations but {len(raw)} actions.")
        logp = heads.log_prob(self.spec.action, outputs, self.weights[LOG_STD], raw, self._legal_actions(leaves, mask))
        return logp if batched else float(logp[0])

    def attach_encoder(self, encoder: Any, whose: object) -> None:
        self.spec = with_saved_encoder(self.spec, encoder, self.weights, whose)

    def for_spaces(self, obs: Layout, action: Layout, env_name: str) -> "Policy":
        """The same policy for these spaces, which may differ from its own only in bounds that it had to guess."""
        self.spec.check_fits(obs, action, env_name)
        if not self.spec.is_inferred:
            return self
        weights = with_actions_mapped(self.spec, self.weights, *change_of_bounds(self.spec.action, action))
        spec = self.spec.in_spaces(obs, action)
        return Policy(spec, weights, self.normaliser, value_scale=self.value_scale, seed=self._rng, device=self._device)

    def save(self, path: Path, provenance: Mapping[str, Any]) -> None:
        """`provenance` says where in its run the policy comes from."""
        tensors = dict(self.weights)
        if self.normaliser is not None:
            tensors |= storage.with_prefix("normaliser.", self.normaliser.tensors())
        header = {
            "kind": KIND,
            **self.spec.to_json(),
            "action_mapping": "scale_and_clip",
            "value_scale": self.value_scale,
            "provenance": provenance,
            "metadata": self.metadata,
        }
        storage.save_tensors(path, tensors, header)

    def accepts_state(self, state: object, batch_size: int) -> bool:
        return not self.spec.is_stateful or (isinstance(state, State) and len(state.memory) == batch_size)

    def step(
        self, obs: Leaves, state: State | None, first: np.ndarray, mask: np.ndarray | None, deterministic: bool
    ) -> tuple[Leaves, State | None]:
        embedding, state = self._advance(obs, state if self.spec.is_stateful else None, first)
        outputs = mlp_outputs(self.spec, self.weights, "actor", embedding)
        raw = heads.choose(self.spec.action, outputs, self.weights[LOG_STD], mask, None if deterministic else self._rng)
        return self._action_map.to_env(raw), state if self.spec.is_stateful else None

    def _advance(self, obs: Leaves, state: State | None, first: np.ndarray) -> tuple[np.ndarray, State]:
        seen = self.spec.preprocessor.see(obs, state and state.seen, first)
        memory = np.zeros((len(first), self.spec.memory), np.float32) if state is None else state.memory
        embedding, memory = embed_step(self.spec, self.embed, self.normaliser, seen, memory, first)
        return embedding, State(seen, memory)

    def _outputs(self, network: Network, obs: Leaves) -> np.ndarray:
        if self.spec.is_stateful:
            raise InputError("This policy has memory or stacked frames, so it cannot judge an observation alone.")
        embedding, _ = self._advance(obs, None, np.ones(len(obs[0]), bool))
        return mlp_outputs(self.spec, self.weights, network, embedding)

    def _is_batch(self, obs: Any) -> bool:
        try:
            return np.ndim(self.spec.obs.split(obs)[0]) > len(self.spec.obs.leaves[0].shape)
        except (LookupError, TypeError, ValueError):
            return False  # `checked_values` explains


def mlp_outputs(spec: PolicySpec, weights: Tensors, network: Network, inputs: np.ndarray) -> np.ndarray:
    x = inputs
    for layer in range(len(spec.hidden) + 1):
        if layer:
            x = np.tanh(x) if spec.activation == "tanh" else np.maximum(x, 0)
        x = x @ weights[f"{network}.layers.{layer}.weight"].T + weights[f"{network}.layers.{layer}.bias"]
    return x


def make_embedder(spec: PolicySpec, weights: Tensors, device: str = "cpu") -> Embed:
    if not spec.has_trunk:
        return lambda inputs: inputs.features
    from offbeat.policies.trunk import Embedder

    return Embedder(spec, weights, device)


def network_inputs(spec: PolicySpec, normaliser: RunningMeanStd | None, seen: Leaves) -> NetworkInputs:
    return NetworkInputs(
        features(spec.preprocessor.vectors, normaliser, *spec.preprocessor.flatten(seen)),
        spec.preprocessor.images(seen),
    )


def embed_step(
    spec: PolicySpec,
    embed: Embed,
    normaliser: RunningMeanStd | None,
    seen: Leaves,
    memory: np.ndarray,
    first: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """One step of n episodes: their embedding, and the memory after it."""
    inputs = network_inputs(spec, normaliser, seen)
    if spec.memory:
        inputs = NetworkInputs(inputs.features, inputs.images, np.ones(len(first), int), memory * ~first[:, None])
    embedding = embed(inputs)
    return embedding, embedding[:, spec.encoded_width :]


def with_saved_encoder(spec: PolicySpec, encoder: Any, weights: Tensors, whose: object) -> PolicySpec:
    """A saved spec, with the encoder that it needs. `weights` are the saved ones, or empty."""
    if (encoder is None) != (spec.encoder_width == 0):
        how = "with an encoder of your own. Give it again" if spec.encoder_width else "without an encoder. Leave it out"
        raise InputError(f"{whose} was trained {how} (encoder=, or --encoder file.py:name).")
    if encoder is None:
        return spec
    from offbeat.policies.encoders import with_encoder
    from offbeat.policies.trunk import check_encoder_weights

    spec = with_encoder(spec, encoder)
    if weights:
        check_encoder_weights(spec, weights)
    return spec


def load_policy(path: Path, tensors: Tensors, header: dict[str, Any], seed: int | None, device: str = "cpu") -> Policy:
    """Only a trunk runs on `device`. If it has an encoder, `attach_encoder` must follow."""
    spec = PolicySpec.from_json(header)
    weights = {name: tensors[name].reshape(shape) for net in NETWORKS for name, shape in spec.shapes(net).items()}
    weights |= {name: values for name, values in tensors.items() if name.startswith(TRUNK)}
    moments = storage.without_prefix("normaliser.", tensors)
    normaliser = RunningMeanStd.from_tensors(moments) if moments else None
    if spec.has_trunk and device != "cpu":
        from offbeat.policies.modules import usable_device

        usable_device(device)
    kept = {"value_scale": header["value_scale"], "metadata": header["metadata"]}
    return Policy(spec, weights, normaliser, seed=seed, device=device, **kept)
