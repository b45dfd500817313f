"""A control policy's architecture: how settings and spaces decide it, and its initial weights.

The actor and the critic are MLPs. They read the observation's features or, if there are images, an encoder or a GRU,
the embedding from a shared *trunk*. The actor has `action.width` outputs: a mean for each continuous column, then a
logit for each option of each categorical. A *raw action* is a float32 vector of the Gaussians' samples, unclipped,
then the categoricals' indices.

That is the `gaussian` head, of PPO and clones. The modules `squashed_gaussian` and `q_values` describe SAC's and DQN's.
Their hidden layers are normalised, with no gain or bias, before the activation.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from offbeat.envs.layout import Layout, Leaf, image_scales, image_shape, is_image, make_layout
from offbeat.envs.masks import MASK_PLACES
from offbeat.envs.spaces import space_from_json, space_to_json
from offbeat.errors import InputError, notify
from offbeat.policies.config import NetworkConfig
from offbeat.policies.interface import check_spaces
from offbeat.policies.preprocessing import ObsPreprocessor, Preprocessing
from offbeat.policies.q_values import QHeads
from offbeat.storage import Tensors

Activation = Literal["tanh", "relu", "elu"]
Head = Literal["gaussian", "squashed_gaussian", "q_values"]
Network = Literal["actor", "critic", "second_critic", "cost_critic", "second_cost_critic"]
NETWORKS: dict[Head, tuple[Network, ...]] = {
    "gaussian": ("actor", "critic"),
    "squashed_gaussian": ("actor", "critic", "second_critic"),
    "q_values": ("actor",),
}
COST_CRITICS: tuple[Network, ...] = ("cost_critic", "second_cost_critic")
LAYER_NORM_EPSILON = 1e-5
LOG_STD = "actor.log_std"
FIRST_ACTOR_WEIGHT = "actor.layers.0.weight"
TRUNK = "actor.trunk."
ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-5
DEFAULT_IMAGE_SIZE = 84
MAX_UNSCALED_IMAGE_SIZE = 128
ATARI_FRAMES = 4
_OPTIONAL_NETWORK_FIELDS = ("has_cost_critics", "skips_layer_norm", "critic_keys")


class CNNArchitecture(NamedTuple):
    convolutions: tuple[tuple[int, int, int], ...]
    """Each one's filters, kernel size and stride."""
    n_outputs: int
    """The width of the linear layer after them."""


_NATURE_CNN = CNNArchitecture(((32, 8, 4), (64, 4, 2), (64, 3, 1)), 512)  # Mnih et al., 2015
_NATURE_CNN_MIN_SIDE = 36
_SMALL_CNN = CNNArchitecture(((16, 4, 2), (32, 4, 2)), 128)


@dataclass(frozen=True)
class PolicySpec:
    """Everything about a policy but its weights: its spaces, preprocessing and architecture."""

    obs: Layout
    action: Layout
    hidden: tuple[int, ...]
    activation: Activation
    obs_columns: tuple[str, ...] = ()
    action_columns: tuple[str, ...] = ()
    """For a policy that learned from logs, the names of their columns, in order."""
    is_inferred: bool = False
    """The spaces were guessed from data, so a Box action's bounds are only the range of the data."""
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    obeys_masks: bool = True
    """False under --no-masks."""
    uses_masks: bool = False
    """Its environment gave action masks in training."""
    has_late_masks: bool = False
    """The masks began only after the first reset, so an environment whose reset gives none still fits."""
    memory: int = 0
    """The width of the GRU, if there is one."""
    encoder_width: int = 0
    encoder: Any = None
    """The user's module, if `encoder_width` is not 0. Files hold its weights, but never its code."""
    head: Head = "gaussian"
    critic_hidden: tuple[int, ...] = ()
    atoms: int = 0
    """The hidden layers and the outputs of SAC's critics, which read the embedding and then the raw action."""
    has_cost_critics: bool = False
    """SAC's, under a cost limit."""
    skips_layer_norm: bool = False
    """It is a SAC actor from Stable-Baselines3."""
    critic_keys: tuple[str, ...] = ()
    """The observation's keys that the actor does not read. Its first layer's weights for them are 0."""

    @property
    def networks(self) -> tuple[Network, ...]:
        return NETWORKS[self.head] + (COST_CRITICS if self.has_cost_critics else ())

    @property
    def has_layer_norm(self) -> bool:
        return self.head != "gaussian" and not self.skips_layer_norm

    @cached_property
    def is_actor_input(self) -> np.ndarray:
        """For each input of the actor's MLP, whether it comes from outside `critic_keys`."""
        vectors, flags = self.preprocessor.vectors, np.ones(self.sizes("actor")[0], bool)
        for leaf in vectors.leaves:
            if leaf.path and leaf.path[0] in self.critic_keys:
                flags[vectors.feature_columns(leaf)] = False
        return flags

    @cached_property
    def q_heads(self) -> QHeads:
        return QHeads(tuple(self.action.choice_sizes.tolist()))

    @cached_property
    def preprocessor(self) -> ObsPreprocessor:
        return ObsPreprocessor(self.obs, self.preprocessing)

    @property
    def has_trunk(self) -> bool:
        return bool(self.preprocessor.image_fields or self.encoder_width or self.memory)

    @property
    def needs_masks(self) -> bool:
        return self.uses_masks and not self.has_late_masks

    @property
    def is_stateful(self) -> bool:
        return self.memory > 0 or self.preprocessing.frames > 1

    @property
    def encoded_width(self) -> int:
        """The width of the features after the CNNs or the encoder, and before any GRU."""
        image_width = sum(cnn_architecture(image.shape).n_outputs for image in self.preprocessor.image_fields)
        return self.encoder_width or self.preprocessor.vectors.width + image_width

    def sizes(self, network: Network) -> tuple[int, ...]:
        """The widths of an MLP's layers, from its input to its output."""
        n_inputs, n_actions = self.encoded_width + self.memory, self.action.width
        if self.head == "q_values":
            return (n_inputs, *self.hidden, int(self.q_heads.offsets[-1]) + 1)
        if self.head == "gaussian":
            return (n_inputs, *self.hidden, n_actions if network == "actor" else 1)
        if network == "actor":
            return (n_inputs, *self.hidden, 2 * n_actions)
        return (n_inputs + n_actions, *self.critic_hidden, self.atoms)

    def shapes(self, network: Network) -> dict[str, tuple[int, ...]]:
        """The name and shape of every parameter outside the trunk. Weights are (outputs, inputs), as in torch."""
        shapes: dict[str, tuple[int, ...]] = {}
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(self.sizes(network))):
            shapes[f"{network}.layers.{layer}.weight"] = (outputs, inputs)
            shapes[f"{network}.layers.{layer}.bias"] = (outputs,)
        if network == "actor" and self.head == "gaussian":
            shapes[LOG_STD] = (self.action.n_continuous,)
        return shapes

    def check_fits(self, obs: Layout, action: Layout, env_name: str) -> None:
        """Raise InputError unless the policy can act in an environment with these spaces."""
        check_spaces((self.obs, self.action), (obs, action), env_name, self.is_inferred)

    def with_spaces(self, obs: Layout, action: Layout) -> "PolicySpec":
        """The spec for other spaces that fit. It keeps its observation space if the images' ranges would change."""
        return replace(self, action=action, obs=obs if image_scales(obs) == image_scales(self.obs) else self.obs)

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_space": space_to_json(self.obs.space),
            "action_space": space_to_json(self.action.space),
            "preprocessing": asdict(self.preprocessing),
            "obeys_masks": self.obeys_masks,
            "uses_masks": self.uses_masks,
            "has_late_masks": self.has_late_masks,
            "network": {
                "hidden": list(self.hidden),
                "activation": self.activation,
                "memory": self.memory,
                "encoder_width": self.encoder_width,
                "head": self.head,
                "critic_hidden": list(self.critic_hidden),
                "atoms": self.atoms,
                **{name: value for name in _OPTIONAL_NETWORK_FIELDS if (value := getattr(self, name))},
            },
            "columns": {"observation": list(self.obs_columns), "action": list(self.action_columns)},
            "inferred_spaces": self.is_inferred,
        }

    @staticmethod
    def from_json(header: dict[str, Any]) -> "PolicySpec":
        network, columns = header["network"], header["columns"]
        return PolicySpec(
            obs=make_layout(space_from_json(header["observation_space"]), "observation"),
            action=make_layout(space_from_json(header["action_space"]), "action"),
            hidden=tuple(network["hidden"]),
            activation=network["activation"],
            obs_columns=tuple(columns["observation"]),
            action_columns=tuple(columns["action"]),
            is_inferred=header["inferred_spaces"],
            preprocessing=Preprocessing(**header["preprocessing"]),
            # Format 1 has only uses_masks.
            obeys_masks=header.get("obeys_masks", header["uses_masks"]),
            uses_masks=header["uses_masks"],
            has_late_masks=header.get("has_late_masks", False),
            memory=network["memory"],
            encoder_width=network["encoder_width"],
            head=network.get("head", "gaussian"),
            critic_hidden=tuple(network.get("critic_hidden", ())),
            atoms=network.get("atoms", 0),
            has_cost_critics=network.get("has_cost_critics", False),
            skips_layer_norm=network.get("skips_layer_norm", False),
            critic_keys=tuple(network.get("critic_keys", ())),
        )


def cnn_architecture(shape: tuple[int, ...]) -> CNNArchitecture:
    """The CNN for images of this (height, width, channels)."""
    return _NATURE_CNN if min(shape[:2]) >= _NATURE_CNN_MIN_SIDE else _SMALL_CNN


def initial_weights(
    spec: PolicySpec, rng: np.random.Generator, *, actor_gain: float, critic_gain: float, log_std: float
) -> Tensors:
    """Orthogonal weights and zero biases. Hidden layers have gain sqrt(2), and the last ones the given gains."""
    weights = {}
    for network, last_gain in zip(spec.networks, (actor_gain, critic_gain), strict=True):
        for name, shape in spec.shapes(network).items():
            if name.endswith("weight"):
                is_last = name == f"{network}.layers.{len(spec.hidden)}.weight"
                value = _orthogonal(rng, *shape) * (last_gain if is_last else np.sqrt(2))
            else:
                value = np.full(shape, log_std if name == LOG_STD else 0.0)
            weights[name] = value.astype(np.float32)
    weights[FIRST_ACTOR_WEIGHT] *= spec.is_actor_input
    if spec.has_trunk:
        from offbeat.policies.trunk import initial_trunk_weights

        weights |= initial_trunk_weights(spec, int(rng.integers(2**63)))
    return weights


def with_actions_mapped(spec: PolicySpec, weights: Tensors, scale: np.ndarray, shift: np.ndarray) -> Tensors:
    """The weights of an actor whose Gaussian samples are `scale * sample + shift`."""
    n_logits = spec.action.options
    output_scale, output_shift = np.append(scale, np.ones(n_logits)), np.append(shift, np.zeros(n_logits))
    mapped = _with_outputs_mapped(spec, weights, output_scale, output_shift)
    return mapped | {LOG_STD: (weights[LOG_STD] + np.log(scale)).astype(np.float32)}


def with_logits_scaled(spec: PolicySpec, weights: Tensors, factor: float) -> Tensors:
    """The weights of an actor whose logits are multiplied by `factor`."""
    scale = np.where(np.arange(spec.action.width) < spec.action.n_continuous, 1.0, factor)
    return _with_outputs_mapped(spec, weights, scale, np.zeros_like(scale))


def _with_outputs_mapped(spec: PolicySpec, weights: Tensors, scale: np.ndarray, shift: np.ndarray) -> Tensors:
    """Fold `scale * outputs + shift` into the actor's last layer."""
    last_layer = f"actor.layers.{len(spec.hidden)}"
    weight, bias = f"{last_layer}.weight", f"{last_layer}.bias"
    mapped = {weight: weights[weight] * scale[:, None], bias: weights[bias] * scale + shift}
    return weights | {name: values.astype(np.float32) for name, values in mapped.items()}


def _orthogonal(rng: np.random.Generator, n_rows: int, n_columns: int) -> np.ndarray:
    q, r = np.linalg.qr(rng.standard_normal((max(n_rows, n_columns), min(n_rows, n_columns))))
    q *= np.sign(np.diag(r))  # makes the draw uniform over orthogonal matrices
    return q if n_rows >= n_columns else q.T


def new_spec(given: Mapping[str, Any], obs: Layout, action: Layout, *, is_atari: bool) -> PolicySpec:
    """Build a spec from the `NetworkConfig` settings that the user has `given`. The spaces decide the rest."""
    reads_images = given.get("images", NetworkConfig.images)
    images = [leaf for leaf in obs.leaves if reads_images and is_image(leaf)]
    longest_side = max((max(image_shape(leaf)[:2]) for leaf in images), default=0)
    if reads_images:
        for leaf in obs.leaves:
            _warn_if_misread(leaf)
    if not images and (given.get("atari") or given.get("image_size")):
        raise InputError(
            f"{'atari' if given.get('atari') else 'image_size'} is for images, but {obs.space} holds none. An image is "
            "a Box of 16 by 16 or more, from 0 to 255 or to 1."
        )

    atari = given.get("atari", is_atari and bool(images))
    if atari and not is_atari:
        notify("This is no id of ale_py's, so atari changes what the policy sees, but skips no frames.")
    frames = given.get("frames", ATARI_FRAMES if atari else 1)
    image_size = given.get("image_size", DEFAULT_IMAGE_SIZE if longest_side > MAX_UNSCALED_IMAGE_SIZE else None)
    return PolicySpec(
        obs=obs,
        action=action,
        hidden=given.get("hidden", NetworkConfig.hidden),
        activation=given.get("activation", NetworkConfig.activation),
        preprocessing=Preprocessing(frames=frames, images=reads_images, image_size=image_size, atari=atari),
        memory=given.get("memory_size", NetworkConfig.memory_size) if given.get("memory") == "gru" else 0,
    )


def _warn_if_misread(leaf: Leaf) -> None:
    """Warn if a field is read as an image but may not be one, or the other way round."""
    if is_image(leaf) and leaf.dtype.kind == "f":
        notify(
            f"{leaf.name} is read as an image, so it is clipped to its bounds and kept in 256 levels. "
            "--no-images keeps its numbers."
        )
    elif not is_image(leaf) and leaf.dtype == np.uint8 and len(leaf.shape) > 2 and math.prod(leaf.shape) > 10_000:
        notify(
            f"{leaf.name}, of shape {leaf.shape}, is read as one long vector. If it is a stack of images, "
            "give single ones, and --frames."
        )


def with_masks(spec: PolicySpec, masks: bool | None, has_masks: bool, source_name: str) -> PolicySpec:
    """Apply the `masks` setting. `has_masks` says whether the environment or dataset gives any at the start."""
    if masks and not has_masks:
        raise InputError(
            f"masks is on, but {source_name} gives no action mask in {MASK_PLACES} at the start. Leave --masks "
            "out: a mask "
            "that comes later is obeyed without it."
        )
    return replace(spec, obeys_masks=masks is not False, uses_masks=has_masks, has_late_masks=False)


def with_custom_encoder(spec: PolicySpec, encoder: Any, seed: int) -> PolicySpec:
    """Add the user's encoder, if there is one. Only then is torch imported."""
    if encoder is None:
        return spec
    from offbeat.policies.trunk import with_encoder

    return with_encoder(spec, encoder, seed)


def network_settings(spec: PolicySpec) -> dict[str, Any]:
    """The settings that a policy's weights fix, and that a run which starts from it cannot change."""
    fixed = {
        "hidden": spec.hidden,
        "activation": spec.activation,
        "critic_keys": spec.critic_keys,
        **vars(spec.preprocessing),
    }
    return fixed | ({"memory": "gru", "memory_size": spec.memory} if spec.memory else {"memory": "none"})


def resolved_network_settings(spec: PolicySpec) -> dict[str, Any]:
    """The settings that a run records for its spec. Without masks at the start, `masks` stays open for later ones."""
    return network_settings(spec) | ({"masks": True} if spec.needs_masks else {})
