"""Observations as a table's rows give them, for a policy that learned from named columns."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from offbeat.errors import InputError
from offbeat.policies.spec import PolicySpec


def from_columns(spec: PolicySpec, obs: Any, *, batched: bool) -> Any:
    """The observation in its space's form. It may be given by column name, or as the columns' values in order."""
    layout, is_by_name = spec.obs, hasattr(obs, "keys")
    if is_by_name and isinstance(layout.space, spaces.Box) and spec.obs_columns:
        if missing := [name for name in spec.obs_columns if name not in obs]:
            raise InputError(f"The observation lacks {missing[0]!r}. The policy reads {list(spec.obs_columns)!r:.400}.")
        cells = [np.asarray(obs[name]) for name in spec.obs_columns]
        if len(cells) == 1 and cells[0].ndim > batched:
            return cells[0]
        return np.hstack([cell.reshape(len(cell), -1) if batched and cell.ndim else cell.ravel() for cell in cells])
    if is_by_name or not layout.has_categories:
        return obs

    cells_in_order, sizes = np.asarray(obs, object), [math.prod(leaf.shape) for leaf in layout.leaves]
    if cells_in_order.ndim != 1 + batched or cells_in_order.shape[-1] != sum(sizes):
        raise InputError(
            f"The observation has shape {cells_in_order.shape}, but the policy reads {sum(sizes)} values from the "
            f"columns {list(spec.obs_columns)!r:.400}. Give those in order, or a mapping from their names."
        )
    parts = np.split(cells_in_order, np.cumsum(sizes)[:-1], axis=-1)
    return layout.join(
        [part.reshape(part.shape[:-1] + leaf.shape) for leaf, part in zip(layout.leaves, parts, strict=True)]
    )
