"""Reading `--demos` as transitions for a replay buffer."""

from dataclasses import fields, replace

import numpy as np

from offbeat.data.demos.config import LogConfig
from offbeat.data.demos.dataset import UNUSED, OfflineDataset
from offbeat.data.demos.reading import read_demonstrations
from offbeat.envs.layout import Leaves
from offbeat.envs.masks import mask_from_obs
from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError
from offbeat.offpolicy.config import OffPolicyConfig
from offbeat.offpolicy.replay import Transitions
from offbeat.policies.actions import ActionMap
from offbeat.policies.spec import PolicySpec
from offbeat.training.demos import locate_demos


def read_transitions(config: OffPolicyConfig, spec: PolicySpec, source: EnvSource) -> tuple[Transitions, list[str]]:
    """The demonstrations end to end, as if one environment had made them, and lines that say how they were read."""
    paths, demo_config = locate_demos(config.demos)
    given = {field.name: getattr(config, field.name) for field in fields(LogConfig)}
    given = {name: value for name, value in given.items() if value != getattr(LogConfig, name)}
    dataset = read_demonstrations(
        paths,
        replace(demo_config, weights="uniform", validation=0, **given),
        (spec.obs, spec.action),
        spec,
        reads_masks=spec.obeys_masks,
        reads_outcomes=True,
        time_limit=source.time_limit,
    )
    if spec.needs_masks and dataset.masks is None:
        raise InputError(
            f"{source.name} gives action masks, but the demonstrations have none, so their values would count on "
            "illegal actions. Add action_mask columns, or use --no-masks."
        )

    transitions = _to_transitions(dataset, spec, needs_final_obs=config.her)
    n_whole, n_rows = int(transitions.is_whole.sum()), len(transitions.is_whole)
    if not n_whole:
        raise InputError(
            f"None of the {n_rows:,} rows of the demonstrations has a next observation. Log whole episodes, in order, "
            "or add next_obs columns."
        )
    summary = f"{n_whole:,} transitions for the replay buffer, of which {transitions.terminated.sum():,} terminate."
    if n_whole < n_rows:
        summary += f" Left out for want of a next observation: {n_rows - n_whole:,}."
    return transitions, [*dataset.summary[:-1], summary]


def _to_transitions(dataset: OfflineDataset, spec: PolicySpec, *, needs_final_obs: bool) -> Transitions:
    """Only hindsight needs the observation after a termination."""
    outcomes = dataset.outcomes
    assert outcomes is not None
    order = np.lexsort((dataset.time, dataset.episode))
    order = order[dataset.split[order] != UNUSED]
    terminated, continues, has_next = (
        flags[order, None] for flags in (outcomes.terminated, outcomes.continues, outcomes.has_next)
    )

    masks = next_masks = None
    can_bootstrap = has_next
    if dataset.masks is not None:
        masks = dataset.masks[order, None]
        observed = mask_from_obs(spec.obs, outcomes.next_obs, spec.action)
        next_masks = np.roll(masks, -1, axis=0) & continues[..., None] if observed is None else observed[order, None]
        has_mask = np.asarray(next_masks.any(axis=2))
        can_bootstrap, next_masks = has_next & has_mask, next_masks | ~has_mask[..., None]

    def frames(obs: Leaves) -> Leaves:
        leaves = zip(spec.preprocessor.to_frames(obs), spec.preprocessor.output_layout.leaves, strict=True)
        return [values[order].reshape(len(order), 1, -1).astype(leaf.dtype) for values, leaf in leaves]

    return Transitions(
        obs=frames(dataset.obs),
        next_obs=frames(outcomes.next_obs),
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
