"""An encoder for `toys.Quiz`, as a user would write one."""

import torch
from torch import nn


class Reader(nn.Module):
    """An encoder with dropout, batch statistics, a lazy layer and a frozen parameter, each a trap for a trainer."""

    def __init__(self, width=12):
        super().__init__()
        self.screen = nn.Sequential(nn.Flatten(), nn.LazyLinear(width), nn.BatchNorm1d(width), nn.Dropout(0.5))
        self.gain = nn.Parameter(torch.ones(()), requires_grad=False)

    def forward(self, obs):
        return torch.cat([self.gain * self.screen(obs["screen"]), obs["phase"].flatten(1)], dim=1)
