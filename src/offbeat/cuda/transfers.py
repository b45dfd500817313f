"""Moving arrays to a device without waiting for it, and reading many results back in one wait."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offbeat.cuda.graphs import map_tensors


def to_device(arrays: Any, device: torch.device) -> Any:
    """An array, or nested tuples of them, as tensors. Each keeps its dtype, so that images travel as bytes."""

    def upload(array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if device.type == "cuda":  # a copy from ordinary memory would wait for every queued kernel
            return tensor.pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    return map_tensors(upload, arrays, np.ndarray)


def read(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Copy tensors to the host together, as float64."""
    dtype = torch.float32 if next(iter(tensors.values())).is_mps else torch.float64
    flat = torch.cat([tensor.detach().flatten().to(dtype) for tensor in tensors.values()]).cpu().double().numpy()
    parts = np.split(flat, np.cumsum([tensor.numel() for tensor in tensors.values()])[:-1])
    return {name: part.reshape(tensor.shape) for (name, tensor), part in zip(tensors.items(), parts, strict=True)}


def reads_are_free(device: torch.device) -> bool:
    """Whether a tensor's value can be read without stalling a queue of kernels."""
    return device.type == "cpu"
