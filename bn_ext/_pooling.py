"""One update of the running statistics from many calls."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bn_ext._convert import survey
from bn_ext._reference import running
from bn_ext._reference.synchronized import merge_ranks
from bn_ext._spec.call import Call
from bn_ext.layers import FusedBatchNorm


@contextlib.contextmanager
def pool_statistics(
    model: nn.Module, *, momentum: float | None = None, process_group: Any = None
) -> Iterator[None]:
    """Gives each layer one update, as if all that it sees inside the block were a single batch.

    Each call still normalizes by its own batch. Frozen layers, and layers that made no training
    call, stay as they are. So do all of them if the block raises.

    Args:
        model: a module whose norms have all been converted.
        momentum: replaces each layer's own for this update. 1.0 replaces the statistics.
        process_group: the ranks whose batches are pooled too, in one collective.

    Example:
        >>> layer, batch = bn_ext.BatchNorm1d(8), torch.randn(64, 8)
        >>> with bn_ext.pool_statistics(layer, momentum=1.0), torch.no_grad():
        ...     outputs = [layer(micro_batch) for micro_batch in batch.chunk(8)]
        >>> torch.allclose(layer.running_var, batch.var(0)), int(layer.num_batches_tracked)
        (True, 1)
    """
    layers = _layers_with_statistics(model)
    pools = [
        each.running_mean.new_zeros(1, 3, len(each.running_mean), dtype=torch.float64)
        for each in layers
    ]
    try:
        for layer, pool in zip(layers, pools, strict=True):
            vars(layer)["_pooled_moments"] = pool
        yield
    finally:
        for layer in layers:
            vars(layer).pop("_pooled_moments", None)
    with torch.no_grad():
        tables = [_as_statistics(pool) for pool in pools]
        if process_group is not None and layers:
            tables = _over_ranks(layers, tables, process_group)
        for layer, table in zip(layers, tables, strict=True):
            _update(layer, table, layer.momentum if momentum is None else momentum)


def _layers_with_statistics(model: nn.Module) -> list[Any]:
    layers = []
    for name, norm in survey.norms_of(model).items():
        if survey.is_frozen_by_class(norm):
            continue
        if not isinstance(norm, FusedBatchNorm):
            problem = "it is not converted. Call bn_ext.convert(model) first"
        elif norm.running_mean is None or norm._is_frozen():
            continue
        elif nn.parameter.is_lazy(norm.running_mean):
            problem = "it is lazy, so run one batch first"
        elif norm._pooled_moments is not None:
            problem = "they are being pooled already"
        else:
            layers.append(norm)
            continue
        raise ValueError(f"cannot pool the statistics of {survey.title(name)}: {problem}")
    return layers


def _as_statistics(pool: Tensor) -> Tensor:
    """The count, the mean and the biased variance, as rows."""
    count, mean, squares = pool[0]
    return torch.stack([count, mean, squares / count.clamp(min=1)])


def _over_ranks(layers: list[Any], tables: list[Tensor], group: Any) -> list[Tensor]:
    for layer, table in zip(layers, tables, strict=True):
        # Each rank of a synchronized layer has pooled the values of all its peers already.
        if layer._may_synchronize and layer.process_group is not dist.GroupMember.NON_GROUP_MEMBER:
            peers = set(dist.get_process_group_ranks(layer.process_group or dist.group.WORLD))
            table[0] /= len(peers & set(dist.get_process_group_ranks(group)))
    count, mean, variance = torch.cat([each.to(tables[0].device) for each in tables], dim=1)
    merged = merge_ranks(count, mean, variance, group).split([each.shape[1] for each in tables], 1)
    return [new.to(old.device) for new, old in zip(merged, tables, strict=True)]


def _update(layer: Any, table: Tensor, momentum: float | None) -> None:
    count, batch_mean, batch_var = table
    mean, var, counter = layer.running_mean, layer.running_var, layer.num_batches_tracked
    has_seen_values = count[0] > 0
    number = None if counter is None else counter + has_seen_values
    new = running.advance(
        mean.double(), var.double(), count, batch_mean, batch_var, number, momentum
    )
    # Through `.data`, since a forward's update does not bump the buffers' versions either.
    buffers = Call(running_mean=mean.data, running_var=var.data, num_batches_tracked=counter)
    running.store(buffers, *new, has_seen_values)
