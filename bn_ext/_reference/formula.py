"""The normalization composed of simple operators, for statistics that stock's cannot find."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bn_ext._reference import running
from bn_ext._reference.surroundings import valid_positions
from bn_ext._reference.synchronized import merge_ranks, through_statistics
from bn_ext._spec.call import Call, ghost_batch_count


class _Batch(NamedTuple):
    centered: Tensor  # the input less its mean, which is center + remainder
    size: Tensor
    center: Tensor
    remainder: Tensor
    variance: Tensor
    joined: Tensor | None  # the statistics of all ranks, which carry no gradient


def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    call: Call,
    is_repeat: bool = False,
    recorded: Tensor | None = None,
    group: Any = None,
) -> Tensor:
    """Normalizes `x`, which has its channels in dimension 1, and zeros for padding.

    `recorded` holds the statistics of an earlier forward, to stand in for the running ones.
    """
    valid = valid_positions(x, call)
    if x.dtype != torch.float64:
        x = x.float()
    weight, bias = _per_channel(weight, x), _per_channel(bias, x)
    mean, var = _per_channel(call.running_mean, x), _per_channel(call.running_var, x)
    counter, pool = call.num_batches_tracked, call.pool
    batches: Any = 0
    pieces = ghost_batch_count(x.shape[0], call)
    outputs: list[Tensor] = []
    for index, piece in enumerate([x] if pieces == 1 else list(x.chunk(pieces))):
        if recorded is not None and mean is not None:
            mean, var = _per_channel(recorded[index, 1], x), _per_channel(recorded[index, 2], x)
        if not call.training:
            assert mean is not None and var is not None
            outputs.append(_affine(piece - mean, torch.rsqrt(var + call.eps), weight, bias))
            continue
        own_valid = valid if valid is None or pieces == 1 else valid.chunk(pieces)[index]
        batch = _measure(piece, own_valid)
        if group is not None:
            batch = _join_ranks(batch, piece, recorded, group)
        centered, inv_std = _factors(batch, call.eps)
        counted = torch.ones_like(batch.size, dtype=torch.bool)
        if call.allow_single_element and mean is not None and var is not None:
            counted = batch.size != 1
            batches = batches - (~counted).reshape([]).long()
            centered = torch.where(counted, centered, piece - mean)
            inv_std = torch.where(counted, inv_std, torch.rsqrt(var + call.eps))
        r: Tensor | None = None
        limits = call.renorm
        if limits is not None:
            if recorded is None:
                assert mean is not None and var is not None
                d, r = _corrections(batch, counted, mean, var, limits, call.eps)
            else:
                d = recorded[pieces + index, 1].to(x.dtype).view_as(batch.center)
                r = recorded[pieces + index, 2].to(x.dtype).view_as(batch.center)
            centered, inv_std = centered * inv_std * r + d, torch.ones_like(inv_std)
        y = _affine(centered, inv_std, weight, bias)
        if batch.joined is not None:
            y = y + counted * through_statistics(
                piece.double(), batch.center, own_valid, weight, r, batch.joined, call.eps, group
            )
        outputs.append(y)
        batches = batches + 1
        size, variance = batch.size, batch.variance.detach()
        if call.update and pool is not None:
            pool = running.pooled(pool, size, batch.center, batch.remainder.detach(), variance)
        elif call.update and mean is not None and var is not None:
            number = None if counter is None else counter + batches
            batch_mean = batch.center + batch.remainder.detach()
            mean, var = running.advance(
                mean, var, size, batch_mean, variance, number, call.momentum
            )
    if call.training and call.update:
        if pool is None:
            running.store(call, mean, var, batches, is_repeat)
        else:
            running.overwrite(call.pool, pool, is_repeat)
    return outputs[0] if pieces == 1 else torch.cat(outputs)


def _corrections(
    batch: _Batch, counted: Tensor, mean: Tensor, var: Tensor, limits: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Batch renormalization's d and r. Where the running statistics stand in, they do nothing."""
    r_max, d_max = limits.to(mean.dtype).to(mean.device).unbind()
    inv_std = torch.rsqrt(var + eps)
    d = ((batch.center - mean) + batch.remainder.detach()) * inv_std
    r = torch.sqrt(batch.variance.detach() + eps) * inv_std
    d, r = d.clamp(-d_max, d_max), r.clamp(1 / r_max, r_max)
    return d.masked_fill(~counted, 0), r.masked_fill(~counted, 1)


def _factors(batch: _Batch, eps: float) -> tuple[Tensor, Tensor]:
    """Two factors whose product is centered / sqrt(variance + eps).

    With two values, the derivative of that form subtracts nearly equal terms. The product then
    equals sign(centered) / sqrt(1 + eps / variance), whose derivative does not.
    """
    inv_std = torch.rsqrt(batch.variance + eps)
    if batch.joined is not None:
        return batch.centered, inv_std
    is_pair = (batch.size == 2) & (batch.variance > eps)
    variance = torch.where(is_pair, batch.variance, torch.ones_like(batch.variance))
    return (
        torch.where(is_pair, batch.centered.detach().sign(), batch.centered),
        torch.where(is_pair, torch.rsqrt(1 + eps / variance), inv_std),
    )


def _affine(
    centered: Tensor, inv_std: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    y = centered * (inv_std if weight is None else inv_std * weight)
    return y if bias is None else y + bias


def _per_channel(values: Tensor | None, x: Tensor) -> Tensor | None:
    if values is None:
        return None
    # A copy, so that backward does not see a later update of a buffer.
    return values.to(x.dtype, copy=True).reshape([1, x.shape[1]] + [1] * (x.dim() - 2))


def _sum(values: Tensor, valid: Tensor | None) -> Tensor:
    if valid is not None:
        values = values.masked_fill(~valid, 0)
    return values.sum([0, *range(2, values.dim())], keepdim=True)


def _measure(x: Tensor, valid: Tensor | None) -> _Batch:
    """The statistics of the valid positions of `x`, whose padding must hold zeros."""
    count = _sum(torch.ones_like(x[:, :1]), valid)
    divisor = count.clamp(min=1)
    # The mean of the centered values is what rounding the first mean lost.
    center = _sum(x.detach(), None) / divisor
    centered = x - center
    remainder = _sum(centered, valid) / divisor
    centered = centered - remainder
    variance = _sum(centered * (centered / divisor), valid)
    # An infinite variance would quietly normalize the whole channel to its bias.
    variance = variance.masked_fill(variance.isinf(), float("nan"))
    return _Batch(centered, count, center, remainder, variance, None)


def _join_ranks(own: _Batch, x: Tensor, recorded: Tensor | None, group: Any) -> _Batch:
    if recorded is None:
        with torch.no_grad():
            table = merge_ranks(own.size, own.center.double() + own.remainder, own.variance, group)
    else:
        # The kernels record the running statistics that stood in for one value with a count of 0.
        table = torch.cat([recorded[0, :1].clamp(min=1), recorded[0, 1:]])
    count, mean, variance = table.reshape(3, *own.center.shape)
    # In float64, since with two values the direct and the indirect derivative nearly cancel.
    center = mean.to(x.dtype)
    return _Batch(x.double() - mean, count[:, :1], center, mean - center, variance, table)
