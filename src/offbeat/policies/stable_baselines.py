"""Converting the networks and the normaliser of a live Stable-Baselines3 model. It never imports that library."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from offbeat.envs.layout import Layout, make_layout
from offbeat.errors import InputError
from offbeat.policies.actions import centre_and_radius
from offbeat.policies.policy import Policy
from offbeat.policies.preprocessing import FEATURE_CLIP, Preprocessing, RunningMeanStd
from offbeat.policies.spec import LOG_STD, Activation, Network, PolicySpec, initial_weights, with_actions_mapped
from offbeat.policies.squashed_gaussian import LOG_STD_CENTRE, LOG_STD_RADIUS
from offbeat.storage import Tensors

_ACTIVATIONS: dict[str, Activation] = {"Tanh": "tanh", "ReLU": "relu", "ELU": "elu"}


class _Linear(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray


def convert_model(model: Any, vec_normalize: Any) -> Policy:
    """Raises InputError for what a policy cannot express."""
    theirs = model.policy
    is_sac = hasattr(getattr(theirs, "actor", None), "latent_pi")
    if not (is_sac or hasattr(theirs, "mlp_extractor")) or hasattr(theirs, "lstm_actor"):
        raise _unsupported(f"is a {type(model).__name__}, and not a PPO or a SAC with an MLP")
    if model.use_sde:
        raise _unsupported("explores by gSDE")
    extractor = theirs.actor.features_extractor if is_sac else theirs.pi_features_extractor
    if list(extractor.parameters()):
        raise _unsupported(f"has a {type(extractor).__name__} with weights of its own")

    layers, activation = _read_layers(theirs.actor.latent_pi if is_sac else theirs.mlp_extractor.policy_net)
    obs, action = make_layout(model.observation_space, "observation"), make_layout(model.action_space, "action")
    hidden = tuple(len(layer.bias) for layer in layers)
    spec = PolicySpec(obs, action, hidden, activation, preprocessing=Preprocessing(images=False))
    normaliser, input_map = _convert_inputs(obs, vec_normalize)
    if is_sac:
        spec = replace(spec, head="squashed_gaussian", skips_layer_norm=True, critic_hidden=(2,), atoms=2)
        shapes = spec.shapes("critic") | spec.shapes("second_critic")
        weights = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        weights |= _named("actor", [*layers, _squashed_head(theirs.actor)], input_map)
        return Policy(spec, weights, normaliser, value_scale=None)

    weights = initial_weights(spec, np.random.default_rng(0), actor_gain=0.0, critic_gain=1.0, log_std=0.0)
    weights |= _named("actor", [*layers, _action_head(theirs.action_net, action)], input_map)
    if action.n_continuous:  # its actions are in the environment's units
        centre, radius = centre_and_radius(action.leaves[0])
        radius = np.where(radius, radius, 1)
        weights = with_actions_mapped(spec, weights | {LOG_STD: _array(theirs.log_std)}, 1 / radius, -centre / radius)

    value_layers, _ = _read_layers(theirs.mlp_extractor.value_net)
    if tuple(len(layer.bias) for layer in value_layers) != hidden:
        return Policy(spec, weights, normaliser, value_scale=None)
    weights |= _named("critic", [*value_layers, _linear(theirs.value_net)], input_map)
    scales_rewards = vec_normalize is not None and vec_normalize.norm_reward
    value_scale = math.sqrt(vec_normalize.ret_rms.var + vec_normalize.epsilon) if scales_rewards else 1.0
    return Policy(spec, weights, normaliser, value_scale=value_scale)


def _unsupported(problem: str) -> InputError:
    return InputError(f"The model {problem}. Wrap its predict in a controller, record that, and clone the recording.")


def _array(tensor: Any) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def _linear(module: Any) -> _Linear:
    return _Linear(_array(module.weight), _array(module.bias))


def _read_layers(modules: Iterable[Any]) -> tuple[list[_Linear], Activation]:
    linears, activations = list(modules)[0::2], {type(module).__name__ for module in list(modules)[1::2]}
    if len(activations) > 1 or not activations <= _ACTIVATIONS.keys():
        raise _unsupported(
            f"has {', '.join(sorted(activations))} between its layers, where only Tanh, ReLU or ELU will do"
        )
    if any(getattr(module, "alpha", 1) != 1 for module in modules):
        raise _unsupported("has an ELU whose alpha is not 1")
    return list(map(_linear, linears)), _ACTIVATIONS[activations.pop() if activations else "Tanh"]


def _named(network: Network, layers: list[_Linear], input_map: np.ndarray) -> Tensors:
    layers = [layers[0]._replace(weight=layers[0].weight @ input_map), *layers[1:]]
    return {
        f"{network}.layers.{index}.{name}": values.astype(np.float32)
        for index, layer in enumerate(layers)
        for name, values in layer._asdict().items()
    }


def _action_head(module: Any, action: Layout) -> _Linear:
    """A bit has one logit there, and here a second of 0 before it."""
    head = _linear(module)
    if not isinstance(action.space, spaces.MultiBinary):
        return head
    return _Linear(*(np.insert(values, np.arange(len(values)), 0, axis=0) for values in head))


def _squashed_head(actor: Any) -> _Linear:
    """The means are exact. The log standard deviations agree near the middle of their range, where tanh is linear."""
    mean, log_std = _linear(actor.mu), _linear(actor.log_std)
    weight, bias = log_std.weight / LOG_STD_RADIUS, (log_std.bias - LOG_STD_CENTRE) / LOG_STD_RADIUS
    return _Linear(np.vstack([mean.weight, weight]), np.hstack([mean.bias, bias]))


def _convert_inputs(obs: Layout, vec_normalize: Any) -> tuple[RunningMeanStd | None, np.ndarray]:
    """The normaliser, and the matrix that turns our features into the model's, (its features, ours)."""
    normalises = vec_normalize is not None and vec_normalize.norm_obs
    mean, var, scale = np.zeros(obs.n_continuous), np.ones(obs.n_continuous), np.ones(obs.n_continuous)
    gains, order, count = np.ones(obs.width), [], 0
    for leaf in obs.leaves:
        columns = np.arange(obs.width)[obs.feature_columns(leaf)]
        order.append(columns[1::2] if isinstance(leaf.space, spaces.MultiBinary) else columns)
        if not (normalises and leaf.is_continuous):
            continue
        stats = vec_normalize.obs_rms.get(leaf.path[0]) if leaf.path else vec_normalize.obs_rms
        # Our features are clipped at a fixed size, so any other limit becomes a change of units.
        if stats is not None:
            mean[columns], var[columns], count = stats.mean.ravel(), stats.var.ravel(), math.ceil(stats.count)
            gains[columns] = vec_normalize.clip_obs / FEATURE_CLIP
            scale[columns] = 1 / np.sqrt(var[columns] + vec_normalize.epsilon) / gains[columns]
        elif leaf.space.is_bounded():
            gains[columns] = np.maximum(np.abs([leaf.space.low, leaf.space.high]).max(axis=0).ravel() / FEATURE_CLIP, 1)
            scale[columns] = 1 / gains[columns]
        else:
            raise _unsupported(f"normalises part of its observation, but not {leaf.name}, which is unbounded")
    normaliser = RunningMeanStd(mean, var, count, scale) if normalises else None
    return normaliser, np.diag(gains)[np.concatenate(order)]
