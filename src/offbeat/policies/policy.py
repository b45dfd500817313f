"""A policy trained by PPO, SAC, DQN or cloning, and its file. Unless it has a trunk, it needs only NumPy."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offbeat import storage
from offbeat.envs.layout import Layout, Leaves
from offbeat.envs.spaces import Categories
from offbeat.errors import InputError, notify
from offbeat.policies import distributions, q_values, squashed_gaussian
from offbeat.policies.actions import ActionMap, centres_and_radii, change_of_bounds, raw_bounds
from offbeat.policies.columns import from_columns
from offbeat.policies.critic_keys import without_critic_keys
from offbeat.policies.inputs import Embed, NetworkInputs
from offbeat.policies.interface import ControlPolicy, parse_leaves
from offbeat.policies.preprocessing import RunningMeanStd, encode_features
from offbeat.policies.spec import LAYER_NORM_EPSILON, LOG_STD, TRUNK, Network, PolicySpec, with_actions_mapped
from offbeat.storage import Tensors

KIND = "actor_critic"


class RecurrentState(NamedTuple):
    """What a policy with stacked frames or a GRU carries from one step to the next, for a batch of episodes."""

    stacked_obs: Leaves
    memory: np.ndarray
    """(batch size, memory size): the GRU's hidden state."""


class Policy(ControlPolicy[RecurrentState]):
    """An actor and its critics, with a frozen observation normaliser.

    A value is the critic's output times `value_scale`, plus `value_offset`. The scale is None for a clone, whose critic
    was never trained. `env_action` is an action space to act in, whose bounds differ from the spec's.
    """

    def __init__(
        self,
        spec: PolicySpec,
        weights: Tensors,
        normaliser: RunningMeanStd | None,
        *,
        value_scale: float | None = 1.0,
        value_offset: float = 0.0,
        env_action: Layout | None = None,
        metadata: Mapping[str, Any] | None = None,
        seed: int | np.random.Generator | None = None,
        device: str = "cpu",
    ) -> None:
        super().__init__(spec.obs, spec.action, metadata)
        self.spec, self.weights, self.normaliser, self.value_scale = spec, weights, normaliser, value_scale
        self.obeys_masks, self.needs_masks = spec.obeys_masks, spec.needs_masks
        self.reads_observed_masks = spec.uses_masks
        self.value_offset, self._env_action = value_offset, env_action
        self._action_map = ActionMap(spec.action, env_action)
        self._rng, self._device = np.random.default_rng(seed), device

    @cached_property
    def embed(self) -> Embed:
        return make_embedder(self.spec, self.weights, self._device)

    @property
    def actor_alone(self) -> "Policy":
        """The policy for observations without the keys that only its critic sees."""
        return self._reduced if self.spec.critic_keys else self

    @cached_property
    def _reduced(self) -> "Policy":
        parts = without_critic_keys(self.spec, self.weights, self.normaliser)
        return Policy(*parts, value_scale=None, metadata=self.metadata, seed=self._rng, device=self._device)

    def reset(self) -> None:
        ControlPolicy.reset(self.actor_alone)

    def act(self, obs: Any, deterministic: bool = True, *, mask: Any = None) -> Any:
        obs = from_columns(self.spec, obs, batched=False)
        return ControlPolicy.act(self.actor_alone, obs, deterministic, mask=mask)

    def act_batch(
        self, obs: Any, state: Any = None, *, first: Any = None, mask: Any = None, deterministic: bool = True
    ) -> tuple[Any, RecurrentState | None]:
        obs = from_columns(self.spec, obs, batched=True)
        return ControlPolicy.act_batch(
            self.actor_alone, obs, state, first=first, mask=mask, deterministic=deterministic
        )

    @property
    def columns(self) -> tuple[str, ...]:
        """For a policy that learned from logs, the columns that make up an observation, in order."""
        return self.spec.obs_columns

    def value(self, obs: Any, *, mask: Any = None) -> Any:
        """The expected discounted return, in the environment's units: a float, or an array for a batch.

        For SAC and DQN it is the Q-value of the deterministic action, which for DQN depends on `mask`.
        """
        if self.value_scale is None:
            raise InputError("A clone has no critic, and so no values. `offbeat train --init` trains one.")
        leaves, batched = self._parse_one_or_many(obs)
        values = self._scaled_values(leaves, mask) * self.value_scale + self.value_offset
        return values if batched else float(values[0])

    def log_prob(self, obs: Any, action: Any, *, mask: Any = None) -> Any:
        """The log-probability of an action in the environment's form: a float, or an array for a batch.

        For a Box it is a density on the scale where the bounds are -1 and 1: PPO's before clipping, SAC's after tanh.
        """
        if self.spec.critic_keys:
            return self.actor_alone.log_prob(obs, action, mask=mask)
        leaves, batched = self._parse_one_or_many(obs)
        outputs = mlp_outputs(self.spec, self.weights, "actor", self._embed_alone(leaves))
        raw_actions = self._action_map.to_raw(parse_leaves(self.spec.action, action, batched=batched))
        if len(raw_actions) != len(outputs):
            raise InputError(f"There are {len(outputs)} observations but {len(raw_actions)} actions.")
        logp = _log_prob(self.spec, self.weights, outputs, raw_actions, self._legal_actions(leaves, mask))
        return logp if batched else float(logp[0])

    def attach_encoder(self, encoder: Any, policy_name: object) -> None:
        """Give a loaded policy the encoder that it was trained with. `policy_name` is for error messages."""
        self.spec = with_saved_encoder(self.spec, encoder, self.weights, policy_name)

    def for_spaces(self, obs: Layout, action: Layout, env_name: str) -> "Policy":
        """The same policy for these spaces, which may differ from its spec's only in bounds inferred from data."""
        if self.spec.critic_keys and obs.signature == self.actor_alone.spec.obs.signature:
            return self.actor_alone.for_spaces(obs, action, env_name)
        self.spec.check_fits(obs, action, env_name)
        if not self.spec.is_inferred:
            return self
        if isinstance(named := self.spec.action.space, Categories) and not isinstance(action.space, Categories):
            notify(f"{env_name} numbers its actions. The policy's are taken to be in this order: {named.names!r:.200}.")
        weights, spec, env_action = self.weights, self.spec.with_spaces(obs, action), None
        if self.spec.head == "gaussian":
            weights = with_actions_mapped(self.spec, weights, *change_of_bounds(self.spec.action, action))
        elif self.spec.head == "squashed_gaussian":  # whose tanh cannot be stretched
            spec, env_action = replace(spec, action=self.spec.action), action
        return Policy(
            spec,
            weights,
            self.normaliser,
            value_scale=self.value_scale,
            value_offset=self.value_offset,
            env_action=env_action,
            seed=self._rng,
            device=self._device,
        )

    def save(self, path: Path, provenance: Mapping[str, Any]) -> None:
        """Write the policy file. `provenance` says where in its run the policy comes from."""
        tensors = dict(self.weights)
        if self.normaliser is not None:
            tensors |= storage.with_prefix("normaliser.", self.normaliser.tensors())
        header = {
            "kind": KIND,
            **self.spec.to_json(),
            "action_mapping": "scale_and_clip",
            "value_scale": self.value_scale,
            **({"value_offset": self.value_offset} if self.value_offset else {}),
            "provenance": provenance,
            "metadata": self.metadata,
        }
        storage.save_tensors(path, tensors, header)

    def accepts_state(self, state: object, batch_size: int) -> bool:
        return not self.spec.is_stateful or (isinstance(state, RecurrentState) and len(state.memory) == batch_size)

    def step(
        self, obs: Leaves, state: RecurrentState | None, first: np.ndarray, mask: np.ndarray | None, deterministic: bool
    ) -> tuple[Leaves, RecurrentState | None]:
        outputs, state = self.actor_outputs(obs, state, first)
        return self.select(outputs, mask, deterministic), state

    def step_with_logp(
        self, obs: Leaves, state: RecurrentState | None, first: np.ndarray, mask: np.ndarray | None, deterministic: bool
    ) -> tuple[Leaves, RecurrentState | None, np.ndarray | None]:
        if deterministic:
            return super().step_with_logp(obs, state, first, mask, deterministic)
        outputs, state = self.actor_outputs(obs, state, first)
        actions = self.select(outputs, mask, deterministic)
        return actions, state, self.logp_in_env_units(outputs, actions, mask)

    def actor_outputs(
        self, obs: Leaves, state: RecurrentState | None, first: np.ndarray
    ) -> tuple[np.ndarray, RecurrentState | None]:
        """The parameters of the action distribution for checked observations, and the recurrent state after them."""
        embedding, state = self._embed_step(obs, state if self.spec.is_stateful else None, first)
        return mlp_outputs(self.spec, self.weights, "actor", embedding), state if self.spec.is_stateful else None

    def select(self, outputs: np.ndarray, mask: np.ndarray | None, deterministic: bool) -> Leaves:
        """The environment's actions, from `actor_outputs`."""
        return self._action_map.to_env(
            select_actions(self.spec, self.weights, outputs, mask, None if deterministic else self._rng)
        )

    def logp_in_env_units(self, outputs: np.ndarray, actions: Leaves, mask: np.ndarray | None) -> np.ndarray:
        """The log-density of the environment's actions in their own units, so that any two policies' compare.

        Where a Gaussian's samples are clipped to a bound, it is the log-probability of all those.
        """
        layout, raw_actions = self.spec.action, self._action_map.to_raw(actions)
        logp = _log_prob(self.spec, self.weights, outputs, raw_actions, mask).astype(np.float64)
        if not layout.n_continuous:
            return logp
        log_radii = np.log(centres_and_radii(layout)[1])
        if self.spec.head != "gaussian":
            is_outside = (np.abs(raw_actions) > 1 + 1e-6).any(axis=1)
            return np.where(is_outside, -np.inf, logp - log_radii.sum())
        continuous, (low, high) = raw_actions[:, : layout.n_continuous], raw_bounds(layout)
        sides = (continuous >= high - 1e-6).astype(int) - (continuous <= low + 1e-6)
        gain = distributions.log_tail_over_density(outputs, self.weights[LOG_STD], continuous, sides)
        return logp + np.where(sides, gain, -log_radii).sum(axis=1)

    def _embed_step(
        self, obs: Leaves, state: RecurrentState | None, first: np.ndarray
    ) -> tuple[np.ndarray, RecurrentState]:
        stacked_obs = self.spec.preprocessor.process(obs, None if state is None else state.stacked_obs, first)
        memory = np.zeros((len(first), self.spec.memory), np.float32) if state is None else state.memory
        embedding, memory = embed_step(self.spec, self.embed, self.normaliser, stacked_obs, memory, first)
        return embedding, RecurrentState(stacked_obs, memory)

    def _scaled_values(self, obs: Leaves, mask: Any) -> np.ndarray:
        spec, embedding = self.spec, self._embed_alone(obs)
        if spec.head == "gaussian":
            return mlp_outputs(spec, self.weights, "critic", embedding)[:, 0]
        outputs = mlp_outputs(spec, self.weights, "actor", embedding)
        actions = select_actions(spec, self.weights, outputs, self._legal_actions(obs, mask), None)
        if spec.head == "q_values":
            return spec.q_heads.q_values(outputs, spec.q_heads.to_columns(actions))
        inputs = np.hstack([embedding, actions])
        logits = (mlp_outputs(spec, self.weights, critic, inputs) for critic in spec.networks[1:3])
        return np.mean(list(map(squashed_gaussian.expected_value, logits)), axis=0)

    def _embed_alone(self, obs: Leaves) -> np.ndarray:
        if self.spec.is_stateful:
            raise InputError("This policy has memory or stacked frames, so it cannot evaluate a single observation.")
        return self._embed_step(obs, None, np.ones(len(obs[0]), bool))[0]

    def _parse_one_or_many(self, obs: Any) -> tuple[Leaves, bool]:
        """The leaves of an observation or of a batch, and whether it is a batch."""
        layout = self.spec.obs
        try:
            if layout.has_categories and not hasattr(obs, "keys"):
                batched = np.asarray(obs, object).ndim > 1
            else:
                batched = np.ndim(layout.split(obs)[0]) > len(layout.leaves[0].shape)
        except (LookupError, TypeError, ValueError):
            batched = False  # `parse_leaves` explains
        return parse_leaves(layout, from_columns(self.spec, obs, batched=batched), batched=batched), batched


def mlp_outputs(spec: PolicySpec, weights: Tensors, network: Network, inputs: np.ndarray) -> np.ndarray:
    """The forward pass of the actor's or the critic's MLP, in NumPy."""
    x = inputs
    for layer in range(len(spec.sizes(network)) - 1):
        if layer and spec.has_layer_norm:
            x = x - x.sum(axis=-1, keepdims=True) / x.shape[-1]
            x /= np.sqrt((x * x).sum(axis=-1, keepdims=True) / x.shape[-1] + LAYER_NORM_EPSILON)
        if layer:
            x = _activate(x, spec.activation)
        x = x @ weights[f"{network}.layers.{layer}.weight"].T + weights[f"{network}.layers.{layer}.bias"]
    return x


def _activate(x: np.ndarray, activation: str) -> np.ndarray:
    if activation == "tanh":
        return np.tanh(x)
    return np.maximum(x, np.expm1(np.minimum(x, 0)) if activation == "elu" else 0)


def select_actions(
    spec: PolicySpec, weights: Tensors, outputs: np.ndarray, mask: np.ndarray | None, rng: np.random.Generator | None
) -> np.ndarray:
    """Sample raw actions from the actor's `outputs`. Without `rng`, return the deterministic ones."""
    if spec.head == "gaussian":
        return distributions.select_actions(spec.action, outputs, weights[LOG_STD], mask, rng)
    if spec.head == "squashed_gaussian":
        noise = 0.0 if rng is None else rng.standard_normal((len(outputs), spec.action.width), np.float32)
        return squashed_gaussian.sample(outputs, noise)
    heads = spec.q_heads
    legal = None if mask is None else heads.legal_columns(mask)
    if rng is None:
        return heads.to_raw(heads.greedy(outputs, legal))
    noise = q_values.epsilon_greedy_noise(q_values.STOCHASTIC_EPSILON, (len(outputs), len(heads.ranges)), rng)
    return heads.to_raw(heads.select(outputs, legal, noise))


def _log_prob(
    spec: PolicySpec, weights: Tensors, outputs: np.ndarray, raw_actions: np.ndarray, mask: np.ndarray | None
) -> np.ndarray:
    if spec.head == "gaussian":
        return distributions.log_prob(spec.action, outputs, weights[LOG_STD], raw_actions, mask)
    if spec.head == "squashed_gaussian":
        return squashed_gaussian.log_prob(outputs, raw_actions)
    heads = spec.q_heads
    return heads.log_prob(outputs, None if mask is None else heads.legal_columns(mask), heads.to_columns(raw_actions))


def make_embedder(spec: PolicySpec, weights: Tensors, device: str = "cpu") -> Embed:
    """A function that runs the trunk with these weights, or that returns the features if there is no trunk."""
    if not spec.has_trunk:
        return lambda inputs: inputs.features
    from offbeat.policies.trunk import Embedder

    return Embedder(spec, weights, device)


def network_inputs(spec: PolicySpec, normaliser: RunningMeanStd | None, stacked_obs: Leaves) -> NetworkInputs:
    """Normalise and flatten preprocessed observations."""
    continuous, discrete = spec.preprocessor.flatten(stacked_obs)
    return NetworkInputs(
        encode_features(spec.preprocessor.vectors, normaliser, continuous, discrete),
        spec.preprocessor.images(stacked_obs),
    )


def embed_step(
    spec: PolicySpec,
    embed: Embed,
    normaliser: RunningMeanStd | None,
    stacked_obs: Leaves,
    memory: np.ndarray,
    first: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Embed one step of a batch of episodes. Return the embedding, and the hidden state after the step."""
    inputs = network_inputs(spec, normaliser, stacked_obs)
    if spec.memory:
        memory = np.where(first[:, None], np.float32(0), memory)
        inputs = NetworkInputs(inputs.features, inputs.images, lengths=np.ones(len(first), int), memory=memory)
    embedding = embed(inputs)
    return embedding, embedding[:, spec.encoded_width :]


def with_saved_encoder(spec: PolicySpec, encoder: Any, weights: Tensors, policy_name: object) -> PolicySpec:
    """Add `encoder` to a saved spec, and check that it matches the saved `weights`, unless those are empty."""
    if (encoder is None) != (spec.encoder_width == 0):
        how = "with an encoder of your own. Give it again" if spec.encoder_width else "without an encoder. Leave it out"
        raise InputError(f"{policy_name} was trained {how} (encoder=, or --encoder file.py:name).")
    if encoder is None:
        return spec
    from offbeat.policies.trunk import check_encoder_weights, with_encoder

    spec = with_encoder(spec, encoder)
    if weights:
        check_encoder_weights(spec, weights)
    return spec


def load_policy(path: Path, tensors: Tensors, header: dict[str, Any], seed: int | None, device: str = "cpu") -> Policy:
    """Build a policy from its file's contents. If it was trained with an encoder, `attach_encoder` must follow.

    Only a trunk runs on `device`.
    """
    spec = PolicySpec.from_json(header)
    weights: Tensors = {}
    for network in spec.networks:
        weights |= {name: tensors[name].reshape(shape) for name, shape in spec.shapes(network).items()}
    weights |= {name: values for name, values in tensors.items() if name.startswith(TRUNK)}
    obs_stats = storage.without_prefix("normaliser.", tensors)
    normaliser = RunningMeanStd.from_tensors(obs_stats) if obs_stats else None
    if spec.has_trunk and device != "cpu":
        from offbeat.policies.torch_utils import usable_device

        usable_device(device)
    return Policy(
        spec,
        weights,
        normaliser,
        value_scale=header["value_scale"],
        value_offset=header.get("value_offset", 0.0),
        metadata=header["metadata"],
        seed=seed,
        device=device,
    )
