"""The whole layer in plain torch, for every call that the kernels cannot take.

TorchScript compiles this file, which is why its style is so plain.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .call import Call, ghost_batch_count
from .collectives import sum_over_ranks
from .dispatch import assign_buffer
from .layout import keeps_channels_last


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
    channel_dim = call.channel_dim
    x = input if channel_dim == 1 else input.movedim(-1, 1)
    valid = _valid_positions(x, call)
    varies = valid is not None or call.ghost_batch_size is not None or call.allow_single_element
    if as_stock and group is None and not (call.training and varies):
        if valid is not None:
            x = x.masked_fill(~valid, 0)
        y = _stock(x, weight, bias, call, update)
    else:
        y = _normalize_ghost_batches(x, weight, bias, valid, call, update, recorded, group)
        if keeps_channels_last(x, 1):
            y = y.movedim(1, -1).contiguous().movedim(-1, 1)
        elif channel_dim == 1:
            y = y.contiguous()
    if residual is None and valid is None and call.activation is None and channel_dim == 1:
        return y if y.dtype == input.dtype else y.to(input.dtype)

    if residual is not None:
        y = y + (residual if channel_dim == 1 else residual.movedim(-1, 1))
    # Every activation maps 0 to 0, and masking first keeps NaN out of its derivative.
    if valid is not None:
        y = y.masked_fill(~valid, 0)
    y = _activate(y, call).to(input.dtype)
    if channel_dim != 1:
        return y.movedim(1, -1).contiguous()
    if keeps_channels_last(input, 1):
        return y.movedim(1, -1).contiguous().movedim(-1, 1)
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
    if name is None:
        return y
    if name == "relu":
        return F.relu(y)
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
    count = ghost_batch_count(x.shape[0], call)
    inputs = [x] if count == 1 else list(x.chunk(count))
    outputs: list[Tensor] = []
    for index, piece in enumerate(inputs):
        piece_valid = valid if valid is None or count == 1 else valid.chunk(count)[index]
        mean, var = call.running_mean, call.running_var
        if recorded is not None and mean is not None:
            mean, var = recorded[index, 1], recorded[index, 2]
        centered, variance = _center(piece, piece_valid, mean, var, call, update, group)
        scale = torch.rsqrt(variance + call.eps)
        if weight is not None:
            scale = scale * _per_channel(weight, piece)
        y = centered * scale
        outputs.append(y if bias is None else y + _per_channel(bias, piece))
    return outputs[0] if count == 1 else torch.cat(outputs)


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    # A copy, so that backward does not see a later update of a buffer.
    return values.to(x.dtype, copy=True).reshape([1, x.shape[1]] + [1] * (x.dim() - 2))


def _sum(values: Tensor, valid: Tensor | None, group: Any) -> Tensor:
    if valid is not None:
        values = values.masked_fill(~valid, 0)
    total = values.sum([0] + list(range(2, values.dim())), keepdim=True)  # noqa: RUF005
    if not torch.jit.is_scripting():  # noqa: SIM102
        if group is not None:
            total = sum_over_ranks(total, group)
    return total


def _center(
    x: Tensor,
    valid: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    call: Call,
    update: bool,
    group: Any,
) -> tuple[Tensor, Tensor]:
    """Returns x less its mean, and its variance."""
    if valid is not None:
        x = x.masked_fill(~valid, 0)
    if not call.training:
        assert running_mean is not None and running_var is not None
        return x - _per_channel(running_mean, x), _per_channel(running_var, x)

    count = _sum(torch.ones_like(x[:, :1]), valid, group)
    divisor = count.clamp(min=1)
    # The second step recovers what rounding the mean lost.
    center = _sum(x.detach(), None, group) / divisor
    centered = x - center
    remainder = _sum(centered, valid, group) / divisor
    centered = centered - remainder
    variance = _sum(centered * centered, valid, group) / divisor
    variance = variance.masked_fill(variance.isinf(), float("nan"))

    counts = torch.ones_like(count, dtype=torch.bool)
    if call.allow_single_element and running_mean is not None and running_var is not None:
        counts = count != 1
        centered = torch.where(counts, centered, x - _per_channel(running_mean, x))
        variance = torch.where(counts, variance, _per_channel(running_var, x))
    if update:
        mean, unbiased = center + remainder, variance * (count / (count - 1))
        _update_running(call, mean.detach().flatten(), unbiased.detach().flatten(), count, counts)
    return centered, variance


def _update_running(call: Call, mean: Tensor, var: Tensor, count: Tensor, counts: Tensor) -> None:
    counter, momentum = call.num_batches_tracked, call.momentum
    factor = torch.full([], 0.0 if momentum is None else momentum, dtype=mean.dtype)
    total = counter
    if counter is not None:
        total = counter + counts.reshape([]) if call.allow_single_element else counter + 1
        if momentum is None:
            factor = 1 / total.to(mean.dtype)
    running_mean, running_var = call.running_mean, call.running_var
    if running_mean is not None and running_var is not None:
        new_mean = ((1 - factor) * running_mean.to(mean.dtype) + factor * mean).to(running_mean.dtype)
        new_var = ((1 - factor) * running_var.to(var.dtype) + factor * var).to(running_var.dtype)
        usable = new_mean.isfinite() & new_var.isfinite() & (count.flatten() > 1)
        _assign(running_mean, torch.where(usable, new_mean, running_mean))
        _assign(running_var, torch.where(usable, new_var, running_var))
    if counter is not None and total is not None:
        _assign(counter, total)


def _assign(buffer: Tensor, value: Tensor) -> None:
    if torch.jit.is_scripting():
        buffer.copy_(value)
    else:
        assign_buffer(buffer, value)
