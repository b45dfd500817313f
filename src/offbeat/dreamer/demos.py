"""Reading `--demos` as steps for Dreamer's replay buffer."""

import itertools

import numpy as np

from offbeat.data.demos.dataset import OfflineDataset
from offbeat.dreamer.config import DreamerConfig
from offbeat.dreamer.replay import zero_steps
from offbeat.dreamer.spec import AgentSpec
from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError
from offbeat.policies.actions import ActionMap
from offbeat.storage import Tensors
from offbeat.training.demos import describe_transitions, read_logged_transitions


def read_steps(config: DreamerConfig, spec: AgentSpec, source: EnvSource) -> tuple[Tensors, list[str]]:
    """The logs as a replay buffer's `state_dict`, and lines that say how they were read."""
    if config.action_repeat > 1:
        raise InputError(
            f"A log has an action for every transition, but action_repeat is {config.action_repeat}. Leave --demos or "
            "--action-repeat out."
        )
    dataset, order = read_logged_transitions(
        config.demos,
        config,
        (spec.obs, spec.action),
        source,
        reads_masks=config.masks is not False,
        needs_rewards=not config.relabel,
    )
    assert dataset.outcomes is not None
    lacks_final_obs = (dataset.outcomes.terminated & ~dataset.outcomes.has_next)[order].any()
    if config.relabel and lacks_final_obs:
        raise InputError(
            "relabel needs the observation after each transition, but the demonstrations lack it where an episode "
            "terminates. Add next_obs columns, or put the new rewards in the log."
        )
    steps = _to_steps(dataset, order, spec)
    summary = describe_transitions(int((~steps["first"]).sum()), int(steps["terminal"].sum()), len(order))
    saved = _divide(steps, config.envs, 2 * (config.batch_length + 1))
    if lacks_final_obs:
        saved["lacks_final_obs"] = np.array(True)
    return saved, [*dataset.summary[:-1], summary]


def _to_steps(dataset: OfflineDataset, order: np.ndarray, spec: AgentSpec) -> Tensors:
    """A step for each row, and one more for each episode's final observation.

    Where a termination has no observation after it, the last one stands in, since the reward must still be learned.
    """
    outcomes = dataset.outcomes
    assert outcomes is not None
    ends = ~outcomes.continues[order]
    has_final = ends & (outcomes.has_next | outcomes.terminated)[order]
    at = np.arange(len(order)) + has_final.cumsum() - has_final
    finals, final_rows = at[has_final] + 1, order[has_final]

    steps = zero_steps(spec, len(at) + len(finals))
    is_known = outcomes.has_next[final_rows]
    obs = spec.preprocessor.to_stored([leaf[order] for leaf in dataset.obs])
    final_obs = spec.preprocessor.to_stored(dataset.observations(dataset.next_index[final_rows[is_known]]))
    for i, leaf in enumerate(obs):
        steps[f"obs.{i}"][at], steps[f"obs.{i}"][finals] = leaf, leaf[has_final]
        steps[f"obs.{i}"][finals[is_known]] = final_obs[i]

    leads_on = has_final | ~ends
    steps["action"][at[leads_on]] = ActionMap(spec.action).to_raw(dataset.actions)[order[leads_on]]
    steps["reward"][at[leads_on] + 1] = np.nan_to_num(outcomes.rewards[order[leads_on]])  # NaN awaits relabelling
    steps["first"][at] = np.append(True, ends[:-1])
    steps["last"][finals] = steps["last"][at[~leads_on]] = True
    steps["terminal"][finals] = outcomes.terminated[final_rows]
    if dataset.masks is not None:
        steps["mask"] = np.zeros((len(steps["first"]), spec.action.options), bool)
        steps["mask"][at] = dataset.masks[order]
    return steps


def _divide(steps: Tensors, envs: int, min_length: int) -> Tensors:
    """Share the steps evenly among the environments. A cut in mid-episode repeats a step, and so loses nothing."""
    count = len(steps["first"])
    cuts = np.linspace(0, count, min(envs, max(1, count // min_length)) + 1).astype(int)
    is_mid_episode = np.append(~steps["first"], False)
    parts = [np.arange(start - is_mid_episode[start], stop) for start, stop in itertools.pairwise(cuts)]
    lengths, rows = np.array(list(map(len, parts))), np.concatenate(parts)
    return {name: values[rows] for name, values in steps.items()} | {"lengths": lengths, "unseen": 0 * lengths}
