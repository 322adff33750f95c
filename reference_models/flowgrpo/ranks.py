"""The processes that torchrun started, or this one alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed

from adapterkit.reference_models.flowgrpo.blocks import repeated_blocks

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the one rank that prints and writes."""
        return self.index == 0

    @property
    def share(self) -> slice:
        return slice(self.index, None, self.count)

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in order."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    @contextmanager
    def joined(self, device: str) -> Iterator[None]:
        if self.count > 1:
            if device == "cuda":
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            distributed.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")
        yield
        if self.count > 1:
            distributed.destroy_process_group()


def launched_ranks() -> Ranks:
    return Ranks(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))


def shard(module: torch.nn.Module, device: str, ranks: Ranks) -> None:
    """Spread the weights over the ranks with FSDP2, a block at a time. Gradients are then averaged over the ranks."""
    from torch.distributed.fsdp import fully_shard

    mesh = distributed.device_mesh.init_device_mesh(device, (ranks.count,))
    for part in (*repeated_blocks(module), module):
        fully_shard(part, mesh=mesh, reshard_after_forward=True)


def whole(tensor: Any) -> torch.Tensor:
    """A tensor's full value. If it is sharded, every rank must ask."""
    value: torch.Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return value.detach()


def placed_like(value: torch.Tensor, target: Any) -> torch.Tensor:
    """`value`, which every rank holds whole, on the device of `target` and sharded as it is."""
    if not hasattr(target, "full_tensor"):
        return value.to(target.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
