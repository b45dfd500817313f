"""The off-policy learner: it takes the gradient steps that the transitions so far have made due."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from offbeat import storage
from offbeat.errors import RunError
from offbeat.offpolicy.config import OffPolicyConfig
from offbeat.offpolicy.engine import Algorithm, UpdatePlan, initial_state
from offbeat.offpolicy.experience import Experience, Objective
from offbeat.offpolicy.returns import SCALED_LARGEST_RETURN, RewardScale
from offbeat.policies.actions import change_of_bounds
from offbeat.policies.policy import Policy
from offbeat.policies.spec import TRUNK, PolicySpec
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors

# Batches are drawn together, which spreads NumPy's overhead, up to these limits.
MAX_BATCHES_AT_ONCE = 64
_MAX_FEATURES_AT_ONCE = 2**19


def updates_due(config: OffPolicyConfig, steps: int, updates: int) -> int:
    """The gradient steps still owed after so many transitions. How those were collected makes no difference."""
    first_step = 0 if config.init else config.learning_starts
    return max(0, math.floor((steps - first_step) * config.update_ratio) - updates)


def update_plan(config: OffPolicyConfig, updates: int, has_terminations: bool) -> UpdatePlan:
    """The schedules, at the transition that made the next gradient step due."""
    steps = updates / config.update_ratio + (0 if config.init else config.learning_starts)
    learning_rate = config.learning_rate * (max(0.0, 1 - steps / config.steps) if config.anneal else 1.0)
    plan = UpdatePlan(updates, learning_rate, has_terminations=has_terminations)
    if config.init is None:
        return plan
    steps_since_warmup = steps - config.learning_starts
    decay = min(1.0, max(0.0, 1 - steps_since_warmup / max(1, config.hold_steps)))
    return plan._replace(imitation_coef=decay * config.imitation_coef, q_coef=float(steps_since_warmup >= 0))


def learning_metrics(
    names: Sequence[str], stats: list[np.ndarray], updates: int, learning_rate: float, reward_scale: RewardScale
) -> dict[str, float]:
    """Means over the rows of the tables `stats`, each a gradient step. Values are in the environment's units."""
    metrics = {"updates": updates, "largest_return": reward_scale.largest_return}
    if not stats:
        return metrics
    for name, column in zip(names, np.concatenate(stats).T, strict=True):
        if (values := column[~np.isnan(column)]).size:
            metrics[name] = float(values.mean())
    if not metrics.get("imitation_loss"):
        metrics.pop("imitation_loss", None)
    return metrics | {"q_value": metrics.get("q_value", 0.0) * reward_scale.scale, "learning_rate": learning_rate}


class Learner:
    """Holds an algorithm's engine, and updates it on batches from `experience`.

    It continues from `saved`, an earlier learner's `tensors()`. Without that it begins afresh, apart from those weights
    of the policy `start` that fit. It maximises the task's return, unless it is given another `objective`.
    """

    def __init__(
        self,
        config: OffPolicyConfig,
        spec: PolicySpec,
        algorithm: Algorithm,
        experience: Experience,
        saved: Tensors | None = None,
        start: Policy | None = None,
        objective: Objective | None = None,
    ) -> None:
        self._objective = objective
        self.config, self.spec, self._algorithm, self._experience = config, spec, algorithm, experience
        if saved is None:
            weights = algorithm.initial_weights(config, spec, generator(config.seed, Stream.WEIGHTS))
            state, self.updates = initial_state(weights | self._inherit(start)), 0
        else:
            state, self.updates = storage.without_prefix("engine.", saved), int(saved["updates"])
            if saved["has_late_masks"]:
                self.enable_late_masks()
        self._engine = algorithm.make_engine(config, spec, state, self.updates)
        self.weights = self._engine.weights()
        self._stats: list[np.ndarray] = []
        self._learning_rate = config.learning_rate

        preprocessor = spec.preprocessor
        pixels = sum(preprocessor.frames * math.prod(image.shape) for image in preprocessor.image_fields)
        features_per_batch = config.batch_size * (preprocessor.vectors.width + pixels + spec.action.width)
        self._batches_at_once = min(MAX_BATCHES_AT_ONCE, math.ceil(_MAX_FEATURES_AT_ONCE / features_per_batch))

    def update(self, steps: int, start: Policy | None = None, cost_multiplier: float = 0.0) -> None:
        """Take the gradient steps that are due after `steps` transitions. `start` is the policy to imitate, if any."""
        while n_batches := min(updates_due(self.config, steps, self.updates), self._batches_at_once):
            plan = update_plan(self.config, self.updates, self._experience.has_terminations)
            plan = plan._replace(cost_multiplier=cost_multiplier)
            rng = generator(self.config.seed, Stream.MINIBATCHES, self.updates)
            batches = self._experience.sample(n_batches, rng, start if plan.imitation_coef else None, self._objective)
            self._stats.append(self._engine.update(batches, plan))
            self.updates, self._learning_rate = self.updates + n_batches, plan.learning_rate
        self._accept_weights(self._engine.weights())

    def metrics(self) -> dict[str, float]:
        stats, self._stats, reward_scale = self._stats, [], self._experience.reward_scale
        return learning_metrics(self._algorithm.stats, stats, self.updates, self._learning_rate, reward_scale)

    def policy(self, metadata: Mapping[str, Any] | None = None) -> Policy:
        normaliser, scale = self._experience.normaliser, self._experience.reward_scale.scale
        return Policy(self.spec, self.weights, normaliser, value_scale=scale, metadata=metadata)

    def enable_late_masks(self) -> None:
        """Record that the environment gives action masks, although its first reset gave none."""
        self.spec = replace(self.spec, uses_masks=True, has_late_masks=True)

    def tensors(self) -> Tensors:
        counters = {"updates": np.array(self.updates), "has_late_masks": np.array(self.spec.has_late_masks)}
        return counters | storage.with_prefix("engine.", self._engine.state())

    def close(self) -> None:
        self._engine.close()

    def _inherit(self, start: Policy | None) -> Tensors:
        """Adopt the starting policy's statistics. Return its weights, or its trunk's if another algorithm made it."""
        if start is None:
            return {}
        self._experience.obs_stats = start.normaliser or self._experience.obs_stats
        if start.spec.head != self.spec.head or not start.spec.has_layer_norm:
            return {name: values for name, values in start.weights.items() if name.startswith(TRUNK)}
        self._experience.reward_scale.inherited = start.value_scale or 0.0
        weights = {name: values for name, values in start.weights.items() if name.split(".")[0] in self.spec.networks}
        if start.value_offset:
            weights, self._experience.reward_scale.inherited = _without_value_offset(start, weights)
        scale, shift = change_of_bounds(start.spec.action, self.spec.action)
        return weights if (scale == 1).all() and not shift.any() else _with_new_bounds(self.spec, weights, scale, shift)

    def _accept_weights(self, weights: Tensors) -> None:
        for name, values in weights.items():
            # An encoder's buffer may hold an infinity by design.
            if not (np.isfinite(values).all() or np.array_equal(values, self.weights[name])):
                raise RunError(
                    f"By update {self.updates:,}, {name} was not finite, although the environment's numbers were. "
                    "Lower the learning rate, or leave normalise_obs on."
                )
        self.weights = weights


def _without_value_offset(start: Policy, weights: Tensors) -> tuple[Tensors, float]:
    """Weights and a value scale for rewards that are not centred. SAC's critics cannot be shifted, and begin afresh."""
    if start.spec.head != "q_values":
        return {name: values for name, values in weights.items() if name.startswith("actor.")}, 0.0
    old_scale, last_layer = start.value_scale or 1.0, f"actor.layers.{len(start.spec.hidden)}"
    scale = old_scale + abs(start.value_offset) / SCALED_LARGEST_RETURN
    rescaled = {
        name: weights[name] * np.float32(old_scale / scale) for name in (f"{last_layer}.weight", f"{last_layer}.bias")
    }
    rescaled[f"{last_layer}.bias"][-1] += start.value_offset / scale
    return weights | rescaled, scale


def _with_new_bounds(spec: PolicySpec, weights: Tensors, scale: np.ndarray, shift: np.ndarray) -> Tensors:
    """SAC's weights for raw actions that are `scale * action + shift`.

    The critics give the same values. Through its tanh the actor can only be near, and imitation makes up the rest.
    """
    mapped, width = {name: values.copy() for name, values in weights.items()}, len(scale)
    for critic in (network for network in spec.networks[1:] if f"{network}.layers.0.weight" in weights):
        action_weights = mapped[f"{critic}.layers.0.weight"][:, -width:]
        action_weights /= scale
        mapped[f"{critic}.layers.0.bias"] -= action_weights @ shift
    centre, last_layer = shift.clip(-0.9, 0.9), f"actor.layers.{len(spec.hidden)}"
    slope = scale / (1 - centre**2)
    mapped[f"{last_layer}.weight"][:width] *= slope[:, None]
    mapped[f"{last_layer}.bias"][:width] = weights[f"{last_layer}.bias"][:width] * slope + np.arctanh(centre)
    return mapped
