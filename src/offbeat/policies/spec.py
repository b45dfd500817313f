"""What a policy looks like, and its first weights.

The actor and the critic are MLPs. They read the observation's features, or the embedding that a *trunk* makes of
it where there are images, an encoder or memory. The actor writes `action.width` outputs: a mean for each
continuous column, then a logit for each option of each choice. A *raw action* is a float32 row holding the
Gaussian samples, unclipped, then the chosen indices.
"""

import itertools
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from offbeat.envs.images import image_scales
from offbeat.envs.layout import Layout, make_layout
from offbeat.envs.spaces import space_from_json, space_to_json
from offbeat.policies.interface import check_spaces
from offbeat.policies.preprocessing import ObsPreprocessor, Preprocessing
from offbeat.storage import Tensors

Activation = Literal["tanh", "relu"]
Network = Literal["actor", "critic"]
NETWORKS: tuple[Network, ...] = ("actor", "critic")
LOG_STD = "actor.log_std"
TRUNK = "actor.trunk."
ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-5
# Each convolution's filters, kernel and stride, and the width of the layer after them. The first is from
# Mnih et al., 2015, and needs sides of 36.
_LARGE_CNN = (((32, 8, 4), (64, 4, 2), (64, 3, 1)), 512)
_SMALL_CNN = (((16, 4, 2), (32, 4, 2)), 128)


@dataclass(frozen=True)
class PolicySpec:
    obs: Layout
    action: Layout
    hidden: tuple[int, ...]
    activation: Activation
    obs_columns: tuple[str, ...] = ()
    action_columns: tuple[str, ...] = ()
    """For a clone, the names of the columns that it learned from, in order."""
    is_inferred: bool = False
    """The spaces were guessed from data, so a Box action's bounds are only the range that was seen."""
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    obeys_masks: bool = True
    """False under --no-masks."""
    uses_masks: bool = False
    """Its environment gave action masks in training."""
    has_late_masks: bool = False
    """Those began only after the first reset, so an environment whose reset gives none is no mismatch."""
    memory: int = 0
    """The width of the GRU, if there is one."""
    encoder_width: int = 0
    encoder: Any = None
    """The user's module, if `encoder_width` says that there is one. No file holds more of it than its weights."""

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
        images = sum(cnn_plan(picture.shape)[1] for picture in self.preprocessor.image_fields)
        return self.encoder_width or self.preprocessor.vectors.width + images

    def sizes(self, network: Network) -> tuple[int, ...]:
        return (self.encoded_width + self.memory, *self.hidden, self.action.width if network == "actor" else 1)

    def shapes(self, network: Network) -> dict[str, tuple[int, ...]]:
        """The name and shape of every parameter outside the trunk. Weights are (outputs, inputs), as in torch."""
        shapes: dict[str, tuple[int, ...]] = {}
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(self.sizes(network))):
            shapes[f"{network}.layers.{layer}.weight"] = (outputs, inputs)
            shapes[f"{network}.layers.{layer}.bias"] = (outputs,)
        if network == "actor":
            shapes[LOG_STD] = (self.action.n_continuous,)
        return shapes

    def check_fits(self, obs: Layout, action: Layout, env_name: str) -> None:
        check_spaces((self.obs, self.action), (obs, action), env_name, self.is_inferred)

    def in_spaces(self, obs: Layout, action: Layout) -> "PolicySpec":
        """For spaces that fit. An observation's bounds decide what is an image, so it keeps its own."""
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
            },
            "columns": {"observation": list(self.obs_columns), "action": list(self.action_columns)},
            "inferred_spaces": self.is_inferred,
        }

    @staticmethod
    def from_json(described: dict[str, Any]) -> "PolicySpec":
        columns = described["columns"]
        return PolicySpec(
            make_layout(space_from_json(described["observation_space"]), "observation"),
            make_layout(space_from_json(described["action_space"]), "action"),
            tuple(described["network"]["hidden"]),
            described["network"]["activation"],
            tuple(columns["observation"]),
            tuple(columns["action"]),
            described["inferred_spaces"],
            Preprocessing(**described["preprocessing"]),
            # Format 1 has only uses_masks.
            obeys_masks=described.get("obeys_masks", described["uses_masks"]),
            uses_masks=described["uses_masks"],
            has_late_masks=described.get("has_late_masks", False),
            memory=described["network"]["memory"],
            encoder_width=described["network"]["encoder_width"],
        )


def cnn_plan(shape: tuple[int, ...]) -> tuple[tuple[tuple[int, int, int], ...], int]:
    return _LARGE_CNN if min(shape[:2]) >= 36 else _SMALL_CNN


def initial_weights(
    spec: PolicySpec, rng: np.random.Generator, *, actor_gain: float, critic_gain: float, log_std: float
) -> Tensors:
    """Orthogonal weights and zero biases. Hidden layers have gain sqrt(2), and the last ones the given gains."""
    weights = {}
    for network, last_gain in zip(NETWORKS, (actor_gain, critic_gain), strict=True):
        for name, shape in spec.shapes(network).items():
            if name.endswith("weight"):
                is_last = name == f"{network}.layers.{len(spec.hidden)}.weight"
                value = _orthogonal(rng, *shape) * (last_gain if is_last else np.sqrt(2))
            else:
                value = np.full(shape, log_std if name == LOG_STD else 0.0)
            weights[name] = value.astype(np.float32)
    if spec.has_trunk:
        from offbeat.policies.trunk import first_weights

        weights |= first_weights(spec, int(rng.integers(2**63)))
    return weights


def with_actions_mapped(spec: PolicySpec, weights: Tensors, scale: np.ndarray, shift: np.ndarray) -> Tensors:
    """The weights of an actor whose Gaussian samples are `scale * sample + shift`."""
    rest = spec.action.options
    mapped = _with_outputs_mapped(spec, weights, np.append(scale, np.ones(rest)), np.append(shift, np.zeros(rest)))
    return mapped | {LOG_STD: (weights[LOG_STD] + np.log(scale)).astype(np.float32)}


def with_logits_scaled(spec: PolicySpec, weights: Tensors, factor: float) -> Tensors:
    scale = np.where(np.arange(spec.action.width) < spec.action.n_continuous, 1.0, factor)
    return _with_outputs_mapped(spec, weights, scale, np.zeros_like(scale))


def _with_outputs_mapped(spec: PolicySpec, weights: Tensors, scale: np.ndarray, shift: np.ndarray) -> Tensors:
    weight, bias = (f"actor.layers.{len(spec.hidden)}.{name}" for name in ("weight", "bias"))
    mapped = {weight: weights[weight] * scale[:, None], bias: weights[bias] * scale + shift}
    return weights | {name: values.astype(np.float32) for name, values in mapped.items()}


def _orthogonal(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))  # makes the draw uniform over orthogonal matrices
    return q if rows >= columns else q.T
