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


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = local.clone(memory_format=torch.contiguous_format)
        add_in_place(total, group)
        return total

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor) -> tuple[Tensor, None]:
        return sum_over_ranks(grad_total, ctx.group), None


def sum_over_ranks(local: Tensor, group: Any) -> Tensor:
    """A sum that can be differentiated any number of times."""
    return _SumOverRanks.apply(local, group)
