"""The whole layer in plain torch, for every call that the kernels cannot take.

TorchScript compiles this file, which is why its style is so plain.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .call import Call, ghost_batch_count
from .dispatch import assign_buffer
from .layout import keeps_channels_last
from .reference_sync import merge_ranks, through_statistics


class _Batch(NamedTuple):
    centered: Tensor  # the input less its mean, which is center + remainder
    size: Tensor
    center: Tensor
    remainder: Tensor
    variance: Tensor
    indirect: Tensor | None  # to add to the output, if the statistics carry no gradient


def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    update: bool = True,
    as_stock: bool = False,
    recorded: Tensor | None = None,
    group: Any = None,
) -> Tensor:
    """`as_stock` emits PyTorch's own operator where that can express the call.

    `recorded` holds the statistics of an earlier forward, to stand in for the running ones.
    """
    # Counted from the front, since the older ONNX exporter mistranslates negative dimensions.
    last = input.dim() - 1
    x = input if call.channel_dim == 1 else input.movedim(last, 1)
    valid = _valid_positions(x, call)
    if valid is not None:
        x = x.masked_fill(~valid, 0)
    activation = call.activation
    if activation is not None and activation == "relu_first":
        x = F.relu(x)
    varies = valid is not None or call.ghost_batch_size is not None or call.allow_single_element
    if as_stock and group is None and not (call.training and varies):
        y = _stock(x, weight, bias, call, update)
        if residual is None and valid is None and call.activation is None and call.channel_dim == 1:
            return y
    else:
        y = _normalize_ghost_batches(x, weight, bias, valid, call, update, recorded, group)

    if residual is not None:
        y = y + (residual if call.channel_dim == 1 else residual.movedim(last, 1))
    # Every activation maps 0 to 0, and masking first keeps NaN out of its derivative.
    if valid is not None:
        y = y.masked_fill(~valid, 0)
    y = _activate(y, call).to(input.dtype)
    if call.channel_dim != 1:
        return y.movedim(1, last).contiguous()
    if keeps_channels_last(input, 1):
        return y.movedim(1, last).contiguous().movedim(last, 1)
    return y.contiguous()


def _valid_positions(x: Tensor, call: Call) -> Tensor | None:
    mask, lengths = call.mask, call.lengths
    if lengths is not None:
        if x.dim() == 2:
            mask = lengths > 0
        else:
            mask = torch.arange(x.shape[2], device=x.device) < lengths.unsqueeze(1)
    return None if mask is None else mask.unsqueeze(1)


def _activate(y: Tensor, call: Call) -> Tensor:
    name = call.activation
    if name is None or name == "relu_first":
        return y
    if name == "relu":
        return F.relu(y)
    if name == "relu6":
        return F.relu6(y)
    if name == "leaky_relu":
        return F.leaky_relu(y, call.negative_slope)
    return F.silu(y) if name == "silu" else F.gelu(y)


def _stock(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, call: Call, update: bool
) -> Tensor:
    if call.training and not update:
        return F.batch_norm(x, None, None, weight, bias, True, 0.0, call.eps)
    counter, momentum = call.num_batches_tracked, call.momentum
    if call.training and counter is not None:
        counter.add_(1)
        if momentum is None:
            momentum = 1.0 / float(counter)
    factor = 0.0 if momentum is None else momentum
    mean, var = call.running_mean, call.running_var
    return F.batch_norm(x, mean, var, weight, bias, call.training, factor, call.eps)


def _normalize_ghost_batches(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    valid: Tensor | None,
    call: Call,
    update: bool,
    recorded: Tensor | None,
    group: Any,
) -> Tensor:
    if x.dtype != torch.float64:
        x = x.float()
    weight, bias = _per_channel(weight, x), _per_channel(bias, x)
    mean, var = _per_channel(call.running_mean, x), _per_channel(call.running_var, x)
    counter = call.num_batches_tracked
    pieces = ghost_batch_count(x.shape[0], call)
    outputs: list[Tensor] = []
    for index, piece in enumerate([x] if pieces == 1 else list(x.chunk(pieces))):
        if recorded is not None and mean is not None:
            mean, var = _per_channel(recorded[index, 1], x), _per_channel(recorded[index, 2], x)
        if not call.training:
            assert mean is not None and var is not None
            outputs.append(_affine(piece - mean, var, weight, bias, call.eps))
            continue
        own_valid = valid if valid is None or pieces == 1 else valid.chunk(pieces)[index]
        batch = _measure(piece, own_valid)
        if not torch.jit.is_scripting():  # noqa: SIM102
            if group is not None:
                batch = _join_ranks(batch, piece, own_valid, weight, call, recorded, group)
        centered, variance = batch.centered, batch.variance
        counted = torch.ones_like(batch.size, dtype=torch.bool)
        if call.allow_single_element and mean is not None and var is not None:
            counted = batch.size != 1
            centered = torch.where(counted, centered, piece - mean)
            variance = torch.where(counted, variance, var)
        y, indirect = _affine(centered, variance, weight, bias, call.eps), batch.indirect
        outputs.append(y if indirect is None else y + indirect * counted)
        if update and counter is not None:
            counter = counter + counted.reshape([])
        if update and mean is not None and var is not None:
            mean, var = _advance(mean, var, counter, batch, call)
    if update and call.training:
        _assign(call.running_mean, mean)
        _assign(call.running_var, var)
        _assign(call.num_batches_tracked, counter)
    return outputs[0] if pieces == 1 else torch.cat(outputs)


def _affine(
    centered: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    scale = torch.rsqrt(variance + eps)
    y = centered * (scale if weight is None else scale * weight)
    return y if bias is None else y + bias


def _per_channel(values: Tensor | None, x: Tensor) -> Tensor | None:
    if values is None:
        return None
    # A copy, so that backward does not see a later update of a buffer.
    return values.to(x.dtype, copy=True).reshape([1, x.shape[1]] + [1] * (x.dim() - 2))


def _sum(values: Tensor, valid: Tensor | None) -> Tensor:
    if valid is not None:
        values = values.masked_fill(~valid, 0)
    return values.sum([0] + list(range(2, values.dim())), keepdim=True)  # noqa: RUF005


def _measure(x: Tensor, valid: Tensor | None) -> _Batch:
    """Padding must hold zeros."""
    count = _sum(torch.ones_like(x[:, :1]), valid)
    divisor = count.clamp(min=1)
    # The second step recovers what rounding the mean lost.
    center = _sum(x.detach(), None) / divisor
    centered = x - center
    remainder = _sum(centered, valid) / divisor
    centered = centered - remainder
    variance = _sum(centered * (centered / divisor), valid)
    # An infinite variance would quietly normalize the whole channel to its bias.
    variance = variance.masked_fill(variance.isinf(), float("nan"))
    return _Batch(centered, count, center, remainder, variance, None)


def _join_ranks(
    own: _Batch,
    x: Tensor,
    valid: Tensor | None,
    weight: Tensor | None,
    call: Call,
    recorded: Tensor | None,
    group: Any,
) -> _Batch:
    if recorded is None:
        with torch.no_grad():
            table = merge_ranks(own.size, own.center.double() + own.remainder, own.variance, group)
    else:
        # The kernels record the running statistics that stood in for one value with a count of 0.
        table = torch.cat([recorded[0, :1].clamp(min=1), recorded[0, 1:]])
    count, mean, variance = table.reshape(3, *own.center.shape)
    center = mean.to(x.dtype)
    remainder = (mean - center).to(x.dtype)
    indirect = through_statistics(x, valid, weight, table, call.eps, group)
    count, variance = count[:, :1].to(x.dtype), variance.to(x.dtype)
    return _Batch(x - center - remainder, count, center, remainder, variance, indirect)


def _advance(
    mean: Tensor, var: Tensor, counter: Tensor | None, batch: _Batch, call: Call
) -> tuple[Tensor, Tensor]:
    """The running statistics after one more batch, where that leaves them finite."""
    momentum, buffer = call.momentum, call.running_var
    assert buffer is not None
    if momentum is None and counter is not None:
        factor = 1 / counter.to(mean.dtype)
    else:
        factor = torch.full_like(mean, 0.0 if momentum is None else momentum)
    unbiased = batch.variance.detach() * (batch.size / (batch.size - 1))
    new_mean = torch.lerp(mean, batch.center + batch.remainder.detach(), factor)
    new_var = torch.lerp(var, unbiased, factor)
    largest = torch.maximum(new_mean.abs(), new_var).to(buffer.dtype)
    usable = (batch.size > 1) & largest.isfinite()
    return torch.where(usable, new_mean, mean), torch.where(usable, new_var, var)


def _assign(buffer: Tensor | None, value: Tensor | None) -> None:
    if buffer is None or value is None:
        return
    if torch.jit.is_scripting():
        buffer.copy_(value.reshape(buffer.shape))
    else:
        assign_buffer(buffer, value.reshape(buffer.shape))
