"""Making one copy of an environment before training, to see its spaces and masks."""

import contextlib
from typing import NamedTuple

from offbeat.envs.arrays import ArrayKind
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
    arrays: ArrayKind | None = None
    """For a vector environment that computes in torch or JAX."""
    critic_keys: tuple[str, ...] = ()
    """The keys of the observation that the simulator itself marks as privileged."""


def probe_env(source: EnvSource, *, needs_eval_env: bool = False, look_for_masks: bool = False) -> EnvProbe:
    """Make one copy to read its spaces. It is reset only to look for masks, or at a vector environment's arrays."""
    if needs_eval_env and source.is_instance:
        raise InputError("eval_every needs an environment of its own. Pass an id or a factory, not an instance.")

    has_masks = False
    with seeded_globals(0), contextlib.closing(make_vec_env(source, count=1, seed=0)) as envs:
        vector = envs if isinstance(envs, VectorEnvAdapter) and not source.is_envpool else None
        look_for_masks = look_for_masks and envs.action_layout.options > 0
        if look_for_masks or vector is not None:
            envs.reset()
        if look_for_masks:
            has_masks = provides_masks(envs)
            if not has_masks:
                warn_of_unused_masks(envs, source.name)

    if envs.obs_layout.skipped:
        notify(f"Skipping the text in {', '.join(envs.obs_layout.skipped)}: the policy reads only numbers.")
    fixed_envs = envs.count if vector is not None or source.is_instance else None
    probe = EnvProbe(envs.obs_layout, envs.action_layout, fixed_envs, has_masks, envs.agents)
    return probe if vector is None else probe._replace(arrays=vector.arrays, critic_keys=vector.critic_keys)
