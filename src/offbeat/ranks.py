"""The processes that `torchrun` starts, one for each learner, and the sums and exchanges between them.

Every rank must make the same calls in the same order. For a lone process each is free, and torch is never imported.
"""

import atexit
import contextlib
import datetime
import functools
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from offbeat.errors import RunError
from offbeat.host import without_preempting

if TYPE_CHECKING:
    import torch

# Rank 0 writes checkpoints and evaluates while the others wait. A rank that dies is noticed at once, by its socket.
_TIMEOUT = datetime.timedelta(hours=1)
_AWAKE_SECONDS = 0.005


@dataclass(frozen=True)
class Ranks:
    """This process's place among the learners of one run."""

    index: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        """Whether this is the rank that writes."""
        return self.index == 0

    def share(self, total: int, index: int | None = None) -> range:
        """This rank's part of `range(total)`, or that of the rank `index`. The parts' sizes differ by at most 1."""
        index = self.index if index is None else index
        return range(total * index // self.count, total * (index + 1) // self.count)

    def sum(self, values: Any) -> np.ndarray:
        """The elementwise sum of every rank's numbers, as float64."""
        total = np.array(values, np.float64)
        self.sum_in_place(total)
        return total

    def sum_in_place(self, values: "np.ndarray | torch.Tensor") -> None:
        """Replace a contiguous array or tensor with the sum of every rank's."""
        if self.count > 1:
            import torch

            tensor = torch.as_tensor(values)
            with _explaining_lost_ranks():
                if tensor.is_cuda:
                    torch.distributed.all_reduce(tensor, group=_group("nccl"))
                else:
                    _wait_awake(torch.distributed.all_reduce(tensor, group=_group("gloo"), async_op=True))

    def device_mesh(self, device: "torch.device") -> Any:
        """All the ranks, for FSDP to shard over."""
        from torch.distributed.device_mesh import DeviceMesh

        return DeviceMesh.from_group(_group("nccl" if device.type == "cuda" else "gloo"), device.type)

    def gather_bytes(self, message: bytes) -> list[bytes]:
        """Every rank's message, in order. Nothing that crosses the network is pickled."""
        if self.count == 1:
            return [message]
        import torch

        sizes = self.sum(len(message) * (np.arange(self.count) == self.index)).astype(int)
        own = torch.frombuffer(bytearray(message.ljust(sizes.max())), dtype=torch.uint8)
        messages = [torch.empty_like(own) for _ in sizes]
        with _explaining_lost_ranks():
            _wait_awake(torch.distributed.all_gather(messages, own, group=_group("gloo"), async_op=True))
        return [padded[:size].numpy().tobytes() for padded, size in zip(messages, sizes, strict=True)]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, in order. What JSON cannot hold arrives as text."""
        if self.count == 1:
            return [value]
        return [json.loads(message) for message in self.gather_bytes(json.dumps(value, default=str).encode())]


ALONE = Ranks()


def join_ranks() -> Ranks:
    """Connect to the other processes, if `torchrun` has started several."""
    if int(os.environ.get("WORLD_SIZE") or 1) < 2 or not {"RANK", "MASTER_ADDR"} <= os.environ.keys():
        return ALONE
    import torch

    if torch.cuda.is_available():  # so that "cuda" is this rank's card, for the simulator too
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    with _explaining_lost_ranks(), without_preempting():
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo", timeout=_TIMEOUT)
            atexit.register(_leave)
        _group("gloo")
    return Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size())


def has_joined_as_follower() -> bool:
    return _group.cache_info().currsize > 0 and not join_ranks().is_first


@functools.cache
def _group(backend: str) -> Any:
    """A group of offbeat's own, since a program that calls it may have set up another backend."""
    import torch

    return torch.distributed.new_group(backend=backend, timeout=_TIMEOUT)


def _wait_awake(work: Any) -> None:
    """A core that falls idle is slow to wake, and for a while after. So yield to gloo's threads before sleeping."""
    deadline = time.monotonic() + _AWAKE_SECONDS
    while hasattr(os, "sched_yield") and not work.is_completed() and time.monotonic() < deadline:
        os.sched_yield()
    work.wait()


def _leave() -> None:
    import torch

    _group.cache_clear()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@contextlib.contextmanager
def _explaining_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[0]
        raise RunError(
            "Another rank of this run has ended or cannot be reached, so this one stops too. If that rank printed no "
            f"error of its own, it was killed, or the network failed. torch says: {reason:.200}"
        ) from error
