"""Reading `--demos` as transitions for a replay buffer."""

import numpy as np

from offbeat.data.demos.dataset import OfflineDataset
from offbeat.envs.layout import Leaves
from offbeat.envs.masks import mask_from_obs
from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError
from offbeat.offpolicy.config import OffPolicyConfig
from offbeat.offpolicy.replay import Transitions
from offbeat.policies.actions import ActionMap
from offbeat.policies.spec import PolicySpec
from offbeat.training.demos import describe_transitions, read_logged_transitions


def read_transitions(config: OffPolicyConfig, spec: PolicySpec, source: EnvSource) -> tuple[Transitions, list[str]]:
    """The demonstrations end to end, as if one environment had made them, and lines that say how they were read."""
    layouts = spec.obs, spec.action
    dataset, order = read_logged_transitions(config.demos, config, layouts, source, spec, reads_masks=spec.obeys_masks)
    if spec.needs_masks and dataset.masks is None:
        raise InputError(
            f"{source.name} gives action masks, but the demonstrations have none, so their values would count on "
            "illegal actions. Add action_mask columns, or use --no-masks."
        )

    transitions = _to_transitions(dataset, order, spec, needs_final_obs=config.her)
    summary = describe_transitions(int(transitions.is_whole.sum()), int(transitions.terminated.sum()), len(order))
    return transitions, [*dataset.summary[:-1], summary]


def _to_transitions(
    dataset: OfflineDataset, order: np.ndarray, spec: PolicySpec, *, needs_final_obs: bool
) -> Transitions:
    """Only hindsight needs the observation after a termination."""
    outcomes = dataset.outcomes
    assert outcomes is not None
    terminated, continues, has_next = (
        flags[order, None] for flags in (outcomes.terminated, outcomes.continues, outcomes.has_next)
    )

    next_obs = dataset.observations(dataset.next_index)
    masks = next_masks = None
    can_bootstrap = has_next
    if dataset.masks is not None:
        masks = dataset.masks[order, None]
        observed = mask_from_obs(spec.obs, next_obs, spec.action)
        next_masks = np.roll(masks, -1, axis=0) & continues[..., None] if observed is None else observed[order, None]
        has_mask = np.asarray(next_masks.any(axis=2))
        can_bootstrap, next_masks = has_next & has_mask, next_masks | ~has_mask[..., None]

    def frames(obs: Leaves) -> Leaves:
        leaves = zip(spec.preprocessor.to_frames(obs), spec.preprocessor.output_layout.leaves, strict=True)
        return [values[order].reshape(len(order), 1, -1).astype(leaf.dtype) for values, leaf in leaves]

    return Transitions(
        obs=frames(dataset.obs),
        next_obs=frames(next_obs),
        actions=ActionMap(spec.action).to_raw(dataset.actions)[order, None],
        rewards=outcomes.rewards[order, None],
        terminated=terminated,
        done=~continues,
        valid=np.ones_like(terminated),
        is_whole=can_bootstrap | (terminated & (has_next | (not needs_final_obs))),
        extras=np.empty((len(order), 1, 0)),
        masks=masks,
        next_masks=next_masks,
    )
