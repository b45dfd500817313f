"""What the target policy, the one to be evaluated, would have done in each logged state."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from offbeat.data.demos.dataset import OfflineDataset
from offbeat.envs.layout import Layout, Leaves
from offbeat.estimation.episodes import Episodes
from offbeat.policies.actions import ActionMap, raw_bounds
from offbeat.policies.distributions import sample_choices
from offbeat.policies.interface import ControlPolicy
from offbeat.policies.policy import Policy
from offbeat.sampling.controllers import Controller

_STATES_AT_ONCE = 1024
_STATES_TO_TEST_MEMORY = 100
_SAMPLED_ACTIONS = 8
_MAX_ENUMERATED_PAIRS = 2_000_000
_MIN_SHARE_AT_A_TRUE_BOUND = 0.01


Actor = Callable[[Leaves, np.ndarray], np.ndarray]
"""From a batch of observations, and a flag for each that begins an episode, to raw actions."""


class Target(NamedTuple):
    """A policy's action distribution in each state, as K weighted actions: all that there are, or samples."""

    actions: np.ndarray
    """(states, K, action columns), raw."""
    probabilities: np.ndarray
    """(states, K)"""
    logp: np.ndarray | None
    """(transitions,), of the logged actions. None where it has no density, as for a deterministic Box action."""
    has_memory: bool = False
    """Whether its actions depend on more than the state."""
    make_actor: Callable[[], Actor] | None = None
    """For acting in other states than the logged ones, in a batch of episodes."""


def replay_policy(
    policy: ControlPolicy | Controller,
    dataset: OfflineDataset,
    episodes: Episodes,
    rng: np.random.Generator,
    *,
    deterministic: bool,
) -> Target:
    action_map = ActionMap(episodes.action_layout)

    def make_actor() -> Actor:
        state = None

        def act(obs: Leaves, first: np.ndarray) -> np.ndarray:
            nonlocal state
            assert not isinstance(policy, Controller)
            masks = episodes.source.masks_in(obs) if policy.obeys_masks else None
            actions, state = policy.step(obs, state, first, masks, deterministic)
            return action_map.to_raw(actions)

        return act

    def make_controller_actor() -> Actor:
        act = policy.batch_actor(dataset.obs_layout, episodes.action_layout, "the data", deterministic)
        return lambda obs, first: action_map.to_raw(act(obs, first, None))

    if not isinstance(policy, Controller):
        return _replay_saved_policy(policy, dataset, episodes, deterministic)._replace(make_actor=make_actor)
    target = _replay_controller(policy, dataset, episodes, rng)
    return target if policy.has_one_memory else target._replace(make_actor=make_controller_actor)


def _replay_saved_policy(
    policy: ControlPolicy, dataset: OfflineDataset, episodes: Episodes, deterministic: bool
) -> Target:
    has_memory = not isinstance(policy, Policy) or policy.spec.is_stateful
    masks = episodes.masks if policy.obeys_masks else None
    if isinstance(policy, Policy) and not deterministic:
        outputs = _unroll(
            dataset, episodes, has_memory, lambda obs, state, first, _: policy.actor_outputs(obs, state, first)
        )
        return _stochastic_target(policy, outputs, masks, episodes)._replace(has_memory=policy.spec.memory > 0)

    def step(obs: Leaves, state: Any, first: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, Any]:
        actions, state = policy.step(obs, state, first, None if masks is None else masks[indices], deterministic)
        return ActionMap(episodes.action_layout).to_raw(actions), state

    target = _point_target(_unroll(dataset, episodes, has_memory, step), episodes)
    return target._replace(has_memory=not isinstance(policy, Policy) or policy.spec.memory > 0)


_Step = Callable[[Leaves, Any, np.ndarray, np.ndarray], tuple[np.ndarray, Any]]
"""From observations, a recurrent state, `first` flags and the states' indices, to results and a new state."""


def _unroll(dataset: OfflineDataset, episodes: Episodes, has_memory: bool, step: _Step) -> np.ndarray:
    """The result of `step` for every state. With memory, each stretch of the log is stepped through in order."""
    count = len(episodes.is_first)
    starts = np.flatnonzero(episodes.is_first) if has_memory else np.arange(count)
    lengths, results = np.diff(starts, append=count), None
    by_length = np.argsort(lengths, kind="stable")
    for batch in np.array_split(by_length, math.ceil(len(starts) / _STATES_AT_ONCE)):
        state = None
        for time in range(lengths[batch].max()):
            indices = starts[batch] + np.minimum(time, lengths[batch] - 1)
            obs = dataset.observations(episodes.dataset_indices[indices])
            result, state = step(obs, state, np.full(len(batch), time == 0), indices)
            results = np.empty((count, result.shape[1]), result.dtype) if results is None else results
            results[indices[time < lengths[batch]]] = result[time < lengths[batch]]
    assert results is not None
    return results


def _point_target(actions: np.ndarray, episodes: Episodes) -> Target:
    """The target that takes one action in each state."""
    agrees = (actions[episodes.state] == episodes.actions).all(axis=1)
    logp = None if episodes.action_layout.n_continuous else np.where(agrees, 0.0, -np.inf)
    return Target(actions[:, None], np.ones((len(actions), 1)), logp)


def _every_action(layout: Layout, n_states: int) -> np.ndarray | None:
    """(actions, choices), or None if there are too many to list for each state."""
    count = math.prod(layout.choice_sizes.tolist())
    if layout.n_continuous or (count > _SAMPLED_ACTIONS and count * n_states > _MAX_ENUMERATED_PAIRS):
        return None
    return np.array(list(itertools.product(*map(range, layout.choice_sizes))), np.float32)


def _stochastic_target(policy: Policy, outputs: np.ndarray, masks: np.ndarray | None, episodes: Episodes) -> Target:
    action_map, count, logged = ActionMap(episodes.action_layout), len(outputs), episodes.state
    logp = policy.logp_in_env_units(
        outputs[logged], action_map.to_env(episodes.actions), None if masks is None else masks[logged]
    )
    if (every_action := _every_action(episodes.action_layout, count)) is None:
        samples = [action_map.to_raw(policy.select(outputs, masks, False)) for _ in range(_SAMPLED_ACTIONS)]
        return Target(np.stack(samples, axis=1), np.full((count, len(samples)), 1 / len(samples)), logp)
    actions = np.broadcast_to(every_action, (count, *every_action.shape))
    each_logp = [policy.logp_in_env_units(outputs, action_map.to_env(same), masks) for same in actions.swapaxes(0, 1)]
    return Target(actions, np.exp(np.stack(each_logp, axis=1)), logp)


def _replay_controller(
    controller: Controller, dataset: OfflineDataset, episodes: Episodes, rng: np.random.Generator
) -> Target:
    layout, count = episodes.action_layout, len(episodes.is_first)

    def observations() -> Iterator[Any]:
        for indices in np.array_split(episodes.dataset_indices, math.ceil(count / _STATES_AT_ONCE)):
            yield from dataset.obs_layout.unbatch(dataset.obs_layout.with_names(dataset.observations(indices)))

    answers = controller.replay(zip(observations(), episodes.is_first, strict=True), layout, "the data")
    has_memory = False
    if controller.has_state:  # a class may only hold constants, and then answers the same without its history
        afresh = controller.replay(
            zip(observations(), [True] * _STATES_TO_TEST_MEMORY, strict=False), layout, "the data"
        )
        pairs = zip(*(own if isinstance(own, list) else [own] for own in (afresh, answers)), strict=True)
        has_memory = not all(np.array_equal(alone, in_order[: len(alone)]) for alone, in_order in pairs)
    if isinstance(answers, list):
        target = _point_target(_clipped_like_the_logger(ActionMap(layout).to_raw(answers), episodes), episodes)
        return target._replace(has_memory=has_memory)

    def options(raw_actions: np.ndarray) -> np.ndarray:
        return raw_actions.astype(np.int64) + layout.choice_offsets[:-1]

    with np.errstate(divide="ignore"):
        logp = np.log(np.take_along_axis(answers[episodes.state], options(episodes.actions), axis=1)).sum(axis=1)
    if (every_action := _every_action(layout, count)) is not None:
        actions = np.broadcast_to(every_action, (count, *every_action.shape))
        return Target(actions, answers[:, options(every_action)].prod(axis=2), logp, has_memory)
    uniform = rng.random((_SAMPLED_ACTIONS, count, len(layout.choice_sizes)))
    samples = np.stack([sample_choices(layout, answers, draws) for draws in uniform], axis=1).astype(np.float32)
    return Target(samples, np.full(samples.shape[:2], 1 / _SAMPLED_ACTIONS), logp, has_memory)


def _clipped_like_the_logger(actions: np.ndarray, episodes: Episodes) -> np.ndarray:
    """Clip at those bounds where the logger's actions pile up. Any other may be only the edge of the data."""
    n_continuous, (low, high) = episodes.action_layout.n_continuous, raw_bounds(episodes.action_layout)
    logged = episodes.actions[:, :n_continuous]
    low = np.where((logged <= low + 1e-5).mean(axis=0) >= _MIN_SHARE_AT_A_TRUE_BOUND, low, -np.inf)
    high = np.where((logged >= high - 1e-5).mean(axis=0) >= _MIN_SHARE_AT_A_TRUE_BOUND, high, np.inf)
    actions[:, :n_continuous] = actions[:, :n_continuous].clip(low, high)
    return actions
