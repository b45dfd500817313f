"""The world model, and its losses on rows of the replay."""

import torch
from torch import Tensor, nn

from offbeat.dreamer.codecs import Decoder, Encoder, Observed
from offbeat.dreamer.layers import head
from offbeat.dreamer.maths import categorical_kl, two_hot_bins, two_hot_loss, two_hot_mean
from offbeat.dreamer.rssm import RSSM
from offbeat.dreamer.spec import AgentSpec

LOSS_WEIGHTS = {"reconstruction_loss": 1.0, "dynamics_loss": 1.0, "representation_loss": 0.1}
LOSS_WEIGHTS |= {"reward_loss": 1.0, "continue_loss": 1.0}


class WorldModel(nn.Module):
    bins: Tensor

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__()
        size = spec.size
        self._recurrent = size.recurrent
        self.encoder = Encoder(spec.preprocessor, size)
        self.rssm = RSSM(size, spec.action.width, self.encoder.width)
        self.decoder = Decoder(spec.preprocessor, size)
        self.reward = head(size.state, size.hidden, 1, size.bins, scale=0.0)
        self.continues = head(size.state, size.hidden, 1, 1)
        self.register_buffer("bins", two_hot_bins(size.bins), persistent=False)

    def rewards(self, states: Tensor) -> Tensor:
        """The reward expected on arriving at each state."""
        return two_hot_mean(self.reward(states), self.bins)

    def discounts(self, states: Tensor) -> Tensor:
        """The chance that the episode goes on, times gamma."""
        return self.continues(states)[..., 0].float().sigmoid()

    def losses(
        self,
        states: Tensor,
        posterior: Tensor,
        obs: Observed,
        rewards: Tensor,
        discounts: Tensor,
        vector_weight: float,
        free_nats: float,
        is_reward_blind: bool,
    ) -> dict[str, Tensor]:
        """For each of n rows. If `is_reward_blind`, rewards train their head and nothing under it."""
        _, prior = self.rssm.prior(states[:, : self._recurrent], None)
        kl = categorical_kl(posterior.detach(), prior)
        logits = self.continues(states)[:, 0].float()
        return {
            "reconstruction_loss": self.decoder.loss(states, obs, vector_weight),
            "dynamics_loss": kl.clamp(min=free_nats),
            "representation_loss": categorical_kl(posterior, prior.detach()).clamp(min=free_nats),
            "reward_loss": two_hot_loss(
                self.reward(states.detach() if is_reward_blind else states), rewards[:, None], self.bins
            ),
            "continue_loss": nn.functional.binary_cross_entropy_with_logits(logits, discounts, reduction="none"),
            "latent_kl": kl.detach(),
            "latent_entropy": -torch.xlogy(posterior, posterior).sum(dim=(1, 2)).detach(),
        }
