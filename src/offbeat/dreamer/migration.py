"""Bringing the tensors of an earlier format's checkpoint up to today's."""

import numpy as np

from offbeat import storage
from offbeat.dreamer.networks import Networks
from offbeat.storage import Tensors


def with_explorer(saved: Tensors, networks: Networks) -> Tensors:
    """Give a `bonus` run that had no explorer a copy of its task policy, which was trained with the bonus."""
    if networks.explorer is None or any(name.startswith("weights.explorer.") for name in saved):
        return saved
    sizes = {
        name: sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)
        for name, network in networks.named_children()
    }
    task = slice(sizes["world"], sizes["world"] + sizes["task"])
    explorer_start = task.stop + sizes["ensemble"]
    moments = ("optimiser.momentum", "optimiser.squares")
    return {
        **saved,
        **storage.with_prefix("weights.explorer.", storage.without_prefix("weights.task.", saved)),
        **{name: np.insert(saved[name], explorer_start, saved[name][task]) for name in moments},
    }
