"""Making one copy of an environment before training, to see its spaces and masks."""

import contextlib
from typing import NamedTuple

from offbeat.envs.layout import Layout
from offbeat.envs.masks import provides_masks, warn_of_unused_masks
from offbeat.envs.sources import EnvSource, make_vec_env
from offbeat.envs.vector import VectorEnvAdapter
from offbeat.errors import InputError, notify
from offbeat.seeds import seeded_globals


class EnvProbe(NamedTuple):
    """What one copy of an environment shows before training."""

    obs: Layout
    action: Layout
    fixed_envs: int | None
    """The number of copies in a vector environment or an instance. None if any number can be made."""
    has_masks: bool
    """Whether its reset gives an action mask. A later step may give one even if it does not."""
    agents: int = 1
    """The possible agents of one copy, each of which counts as an environment."""


def probe_env(source: EnvSource, *, needs_eval_env: bool = False, look_for_masks: bool = False) -> EnvProbe:
    """Make one copy to read its spaces. It is reset only to look for masks."""
    if needs_eval_env and source.is_instance:
        raise InputError("eval_every needs an environment of its own. Pass an id or a factory, not an instance.")

    has_masks = False
    with seeded_globals(0), contextlib.closing(make_vec_env(source, count=1, seed=0)) as envs:
        if look_for_masks and envs.action_layout.options:
            envs.reset()
            has_masks = provides_masks(envs)
            if not has_masks:
                warn_of_unused_masks(envs, source.name)

    if envs.obs_layout.skipped:
        notify(f"Skipping the text in {', '.join(envs.obs_layout.skipped)}: the policy reads only numbers.")
    can_be_copied = source.is_envpool or not (isinstance(envs, VectorEnvAdapter) or source.is_instance)
    return EnvProbe(envs.obs_layout, envs.action_layout, None if can_be_copied else envs.count, has_masks, envs.agents)
