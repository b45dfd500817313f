"""The inputs of one update: replayed sequences on the device, with every random number that the update will use."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offbeat.cuda import transfers
from offbeat.dreamer.actor_critic import imagination_starts
from offbeat.dreamer.config import DreamerConfig
from offbeat.dreamer.preprocessing import ObsScaling
from offbeat.dreamer.replay import obs_leaves
from offbeat.dreamer.spec import AgentSpec
from offbeat.dreamer.world_model import ObsTensors
from offbeat.storage import Tensors

_MAX_UNIFORM = np.float32(1 - 2**-24)


class Batch(NamedTuple):
    """B sequences of T steps. Shapes begin with (T, B), unless a field says otherwise."""

    obs: ObsTensors
    """(T * B, ...)"""
    rewards: Tensor
    is_first: Tensor
    is_last: Tensor
    is_terminal: Tensor
    actions: Tensor
    """(T + 1, B, raw action): `actions[t]` led to step t, and `actions[t + 1]` was taken from it."""
    masks: Tensor | None
    """The masks of the actions that were taken from each step."""
    disagreement: Tensor | None
    """What the ensemble over states says of the options at each step, if there is one."""
    initial_h: Tensor
    """(B, recurrent): the stored recurrent state before step 0."""
    initial_z: Tensor
    """(B, categoricals): the stored latent before step 0, as class indices."""
    posterior_noise: Tensor
    """Uniform numbers, one for each categorical variable, or -1 to take its mode."""
    imagination_noise: Tensor
    """(actor-critics, horizon, rollouts, columns) uniform numbers: for the latent, the action, and then any mask."""


def make_batch(
    sequences: Tensors,
    config: DreamerConfig,
    spec: AgentSpec,
    *,
    rng: np.random.Generator,
    obs_scaling: ObsScaling,
    reward_unit: float,
    has_masks: bool,
    device: torch.device,
) -> Batch:
    """Prepare (T + 1, B) steps of the replay buffer. The first only supplies the initial state and action."""

    to_device = partial(transfers.to_device, device=device)
    steps = {name: values[1:] for name, values in sequences.items()}
    length, batch_size = steps["reward"].shape
    stored_obs = [leaf.reshape(length * batch_size, *leaf.shape[2:]) for leaf in obs_leaves(steps)]
    obs = spec.preprocessor.model_inputs(stored_obs, obs_scaling)

    starts_per_sequence = len(range(length)[imagination_starts(config.batch_length, config.imagine_every)])
    imagination_noise = _imagination_noise(config, spec, rng, starts_per_sequence * batch_size, has_masks)
    posterior_noise = rng.random((length, batch_size, spec.size.categoricals), np.float32)
    takes_modes = np.diff(np.floor(np.arange(batch_size + 1) * config.mode_share)) > 0  # evenly spaced
    posterior_noise[:, takes_modes] = -1
    return Batch(
        obs=ObsTensors.from_arrays(obs, device),
        rewards=to_device(steps["reward"] / np.float32(reward_unit)),
        is_first=to_device(steps["first"]),
        is_last=to_device(steps["last"]),
        is_terminal=to_device(steps["terminal"]),
        actions=to_device(sequences["action"]),
        masks=to_device(steps["mask"]) if has_masks else None,
        disagreement=to_device(steps["disagreement"]) if "disagreement" in steps else None,
        initial_h=to_device(sequences["h"][0]),
        initial_z=to_device(sequences["z"][0]),
        posterior_noise=to_device(posterior_noise),
        imagination_noise=to_device(imagination_noise),
    )


def _imagination_noise(
    config: DreamerConfig, spec: AgentSpec, rng: np.random.Generator, start_states: int, has_masks: bool
) -> np.ndarray:
    """Draw `Batch.imagination_noise`.

    With `paired_dreams`, each rollout has an antithetic partner with the same latent noise and opposite action noise.
    Each is still an unbiased sample. But what their returns share cancels in the actor's gradient: the latents' noise
    and the critic's error, which would otherwise swamp the effect of one small action.
    """
    actor_critics = 1 if config.explore == "none" else 2
    action_columns = slice(spec.size.categoricals, spec.size.categoricals + spec.raw_action_width)
    columns = action_columns.stop + (spec.action.options if has_masks else 0)
    noise = rng.random((actor_critics, config.horizon, start_states, columns), np.float32)
    if config.mode_share:  # an explorer would seek out the model's rare jumps to new places, which no real step makes
        noise[1:, ..., : spec.size.categoricals] = -1
    if not config.paired_dreams:
        return noise

    antithetic = noise.copy()
    antithetic[..., action_columns] = _MAX_UNIFORM - noise[..., action_columns]
    return np.concatenate([noise, antithetic], axis=-2)
