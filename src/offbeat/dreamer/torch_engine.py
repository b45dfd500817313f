"""The engine for any size and device: autograd, with each step of the loops over time optionally compiled."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from offbeat.dreamer.acceleration import Compiler, Interruptible, Value
from offbeat.dreamer.actor_critic import Actor
from offbeat.dreamer.networks import Networks
from offbeat.dreamer.optimiser import LaProp
from offbeat.dreamer.spec import AgentSpec
from offbeat.dreamer.world_model import RSSM, MaskHead, WorldModel


class TorchEngine:
    """An `Engine` that reads nothing on the host, so that a CUDA graph can capture it."""

    def __init__(self, spec: AgentSpec, networks: Networks, laprop: LaProp, compiler: Compiler) -> None:
        self._spec, self._networks, self._laprop, self._compiler = spec, networks, laprop, compiler
        self.compiled, self.run = compiler.compiled, compiler.run
        self._is_warm = False
        self._gradients: Sequence[Tensor] = ()

    def warm_up(self, dry_run: Callable[[], object], interruptible: Interruptible) -> None:
        if self._compiler.is_enabled and not self._is_warm:
            self._compiler.warm_up(dry_run, interruptible)
            self._is_warm = True

    def observe(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        embeddings, h, z, *other_steps = inputs
        observe_step = self.compiled(RSSM.observe)
        # The initial state requires gradients as every later one does, so that one compiled step serves them all.
        h, z = h.requires_grad_(), z.requires_grad_()
        hs, zs, posteriors = [], [], []
        for embedding, action, is_first, noise in zip(embeddings, *other_steps, strict=True):
            h, z, posterior = observe_step(self._networks.world.rssm, h, z, action, embedding, is_first, noise)
            hs.append(h)
            zs.append(z)
            posteriors.append(posterior)
        return torch.cat([torch.stack(hs), torch.stack(zs)], dim=-1), torch.stack(posteriors)

    def imagine(self, actor: Actor, start_states: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        world, mask_head = self._networks.world, self._networks.mask_head
        first_mask_column = self._spec.size.categoricals + self._spec.raw_action_width
        states, actions, masks = [start_states], [], []
        for step_noise in noise:
            mask = None
            if mask_head is not None:
                mask = self.compiled(MaskHead.sample)(mask_head, states[-1], step_noise[:, first_mask_column:])
                masks.append(mask)
            action, state = self.compiled(_imagine_step)(
                world, actor, states[-1], mask, step_noise[:, :first_mask_column]
            )
            actions.append(action)
            states.append(state)
        return torch.stack(states), torch.stack(actions), torch.stack(masks) if masks else None

    def start(self, function: Callable[[], Value]) -> Callable[[], Value]:
        return function

    def backward(self, terms: Sequence[Tensor]) -> None:
        self._gradients = self._laprop.compute_gradients(torch.stack(list(terms)).sum())

    def optimiser_step(self) -> Tensor:
        gradients, self._gradients = self._gradients, ()
        return self._laprop.step(gradients)


def _imagine_step(
    world: WorldModel, actor: Actor, states: Tensor, mask: Tensor | None, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """Take one step in the world model. Returns the raw actions and the next states."""
    categoricals = world.rssm.prior_latent.categoricals
    actions = actor(states, mask).sample(noise[:, categoricals:])

    h, z = world.split_state(states)
    h = world.rssm.recurrent_step(h, z, actor.encode(actions))
    z, _ = world.rssm.prior(h, noise[:, :categoricals])
    return actions, torch.cat([h, z], dim=1)
