"""The recurrent state-space model. A state is `h`, (n, recurrent), and a one-hot `z`, flat: (n, latent)."""

import torch
from torch import Tensor, nn

from offbeat.dreamer.latent import CategoricalLatent
from offbeat.dreamer.layers import Activation, BlockLinear, linear, mlp
from offbeat.dreamer.spec import BLOCKS, UNIMIX, Size


class RSSM(nn.Module):
    def __init__(self, size: Size, action_width: int, embedding_width: int) -> None:
        super().__init__()
        recurrent, hidden = size.recurrent, size.hidden
        self.read_h, self.read_z, self.read_action = (mlp(n, hidden, 1) for n in (recurrent, size.latent, action_width))
        # Each block reads its own part of h and all of the inputs. The second half of that is one dense product.
        fan_in = recurrent + BLOCKS * 3 * hidden
        self.from_own = BlockLinear(recurrent, recurrent, BLOCKS, fan_in=fan_in, bias=False)
        self.from_inputs = linear(3 * hidden, recurrent, fan_in=fan_in)
        self.activation = Activation(recurrent)
        self.gates = BlockLinear(recurrent, 3 * recurrent, BLOCKS)
        self.prior_layers = mlp(recurrent, hidden, 2)
        self.posterior_layers = mlp(recurrent + embedding_width, hidden, 1)
        self.prior_latent, self.posterior_latent = (
            CategoricalLatent(hidden, size.categoricals, size.classes, UNIMIX) for _ in range(2)
        )

    def advance(self, h: Tensor, z: Tensor, action: Tensor) -> Tensor:
        """The next h, by the block GRU. `action` is encoded."""
        inputs = torch.cat([self.read_h(h), self.read_z(z), self.read_action(action)], dim=1)
        mixed = self.activation(self.from_own(h).flatten(1) + self.from_inputs(inputs))
        reset, candidate, update = self.gates(mixed).chunk(3, dim=2)
        update = (update - 1).sigmoid()
        return (update * (reset.sigmoid() * candidate).tanh() + (1 - update) * h.view(update.shape)).flatten(1).float()

    def prior(self, h: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """z and its probabilities, before the observation. Without `noise`, z is the mode."""
        z, probs = self.prior_latent(self.prior_layers(h), deterministic=noise is None, noise=noise)
        return z.flatten(-2).float(), probs

    def observe(
        self, h: Tensor, z: Tensor, action: Tensor, embedding: Tensor, first: Tensor, noise: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The next h, z and z's probabilities. Where `first`, what came before is wiped, the action too."""
        kept = (~first[:, None]).float()
        h = self.advance(h * kept, z * kept, action * kept)
        features = self.posterior_layers(torch.cat([h, embedding], dim=1))
        z, probs = self.posterior_latent(features, deterministic=noise is None, noise=noise)
        return h, z.flatten(-2).float(), probs
