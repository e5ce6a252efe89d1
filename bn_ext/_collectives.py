"""What synchronized batch norm sends between processes."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bn_ext._torch import distributed


def active_group(process_group: Any) -> Any:
    """The group to synchronize over, or None if there is nobody else."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    group = dist.group.WORLD if process_group is None else process_group
    return group if dist.get_world_size(group) > 1 else None


def refuse_uneven_join() -> None:
    if distributed.is_ddp_shadowing_finished_ranks():
        raise RuntimeError(
            "Under DistributedDataParallel.join(), a rank that runs out of batches would leave "
            "SyncBatchNorm's collectives waiting. Use join(throw_on_early_termination=True), or "
            "give that rank empty batches."
        )


# An eager rank and a compiled one make the same collectives, so they stay in step.
#
# On the CPU both use all_to_all, with a copy for each rank. gloo sends those in one round, whereas
# its all_gather and all_reduce go round a ring.


def _for_each_rank(local: Tensor, ranks: int) -> Tensor:
    return local.expand(ranks, *local.shape[1:]).contiguous()


def gather(local: Tensor, group: Any) -> Tensor:
    """Every rank's tensor of shape (1, *), joined in the order of the ranks."""
    gathered = local.new_empty(dist.get_world_size(group), *local.shape[1:])
    if local.is_cpu:
        dist.all_to_all_single(gathered, _for_each_rank(local, len(gathered)), group=group)
    else:
        dist.all_gather(list(gathered.split(1)), local, group=group)
    return gathered


def gather_in_graph(local: Tensor, group_name: str, ranks: int) -> Tensor:
    operators, ones = distributed.functional_collectives, [1] * ranks
    if local.is_cpu:
        sent = operators.all_to_all_single(_for_each_rank(local, ranks), ones, ones, group_name)
    else:
        sent = operators.all_gather_into_tensor(local, ranks, group_name)
    return operators.wait_tensor(sent)


def total(local: Tensor, group: Any) -> Tensor:
    """The sum over the ranks. It may overwrite `local`."""
    if local.is_cpu:
        return gather(local.reshape(1, -1), group).sum(0).view(local.shape)
    dist.all_reduce(local, group=group)
    return local


def total_in_graph(local: Tensor, group_name: str, ranks: int) -> Tensor:
    if local.is_cpu:
        return gather_in_graph(local.reshape(1, -1), group_name, ranks).sum(0).view(local.shape)
    operators = distributed.functional_collectives
    return operators.wait_tensor(operators.all_reduce(local, "sum", group_name))


class Summed(torch.autograd.Function):
    """Adds up a value from each rank. A `known` sum spares the collective."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, known: Tensor | None, group: Any) -> Tensor:
        ctx.group = group
        if known is not None:
            return known.clone()
        return total(local.clone(memory_format=torch.contiguous_format), group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return Shared.apply(gradient, ctx.group), None, None


class Shared(torch.autograd.Function):
    """Passes on one value, which each rank goes on to use. It is the adjoint of `Summed`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return Summed.apply(gradient, None, ctx.group), None


def can_run_in_graph(group: Any, device: torch.device) -> bool:
    """Whether the functional collectives serve the device. gloo's crash on CUDA tensors."""
    return device.type == "cpu" or f"{device.type}:nccl" in dist.get_backend_config(group)
