"""What synchronized batch norm sends between processes."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def active_group(process_group: Any) -> Any:
    """The group to synchronize over, or None if there is nobody else."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    group = dist.group.WORLD if process_group is None else process_group
    return group if dist.get_world_size(group) > 1 else None


def gather(local: Tensor, group: Any) -> Tensor:
    """Every rank's tensor, joined along the first dimension in the order of the ranks."""
    gathered = local.new_empty(dist.get_world_size(group), *local.shape[1:])
    dist.all_gather(list(gathered.split(1)), local, group=group)
    return gathered


def add_in_place(local: Tensor, group: Any) -> None:
    dist.all_reduce(local, group=group)


class Summed(torch.autograd.Function):
    """From a value on each rank to their one sum. A `total` already known spares the collective."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, total: Tensor | None, group: Any) -> Tensor:
        ctx.group = group
        if total is not None:
            return total.clone()
        total = local.clone(memory_format=torch.contiguous_format)
        add_in_place(total, group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return Shared.apply(gradient, ctx.group), None, None


class Shared(torch.autograd.Function):
    """The adjoint of `Summed`: one value, which each rank goes on to use."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return Summed.apply(gradient, None, ctx.group), None
