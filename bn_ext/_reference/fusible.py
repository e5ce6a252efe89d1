"""A training norm in operators that Inductor can fuse with their neighbours.

Inductor makes as many passes of it as of stock's. Unlike stock's, it keeps its accuracy on data far
from zero, and updates the running statistics as the kernels do.
"""

from typing import Any

import torch
from torch import Tensor

from bn_ext._reference import running
from bn_ext._spec.call import Call


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, call: Call, update_flag: Tensor | None
) -> Tensor:
    """Normalizes `x` along dimension 1, and updates the buffers unless `update_flag` is false."""
    y, batch_mean, batch_var = _Normalize.apply(x, weight, bias, call.eps)
    if not call.update:
        return y
    mean, var, counter = call.running_mean, call.running_var, call.num_batches_tracked
    if mean is not None and var is not None:
        size, number = x.numel() // x.shape[1], None if counter is None else counter + 1
        old = mean.to(batch_mean.dtype), var.to(batch_var.dtype)
        mean, var = running.advance(*old, size, batch_mean, batch_var, number, call.momentum)
        if update_flag is not None:
            mean, var = mean.where(update_flag, old[0]), var.where(update_flag, old[1])
    running.store(call, mean, var, 1 if update_flag is None else update_flag)
    return y


def _shifted(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel less its first value, and that value. The rest then has a small mean."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    first = x[(slice(1), slice(None), *[slice(1)] * (x.dim() - 2))]
    return x - first, first


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _scale(inv_std: Tensor, weight: Tensor | None) -> Tensor:
    return inv_std if weight is None else inv_std * weight.reshape(inv_std.shape)


class _Normalize(torch.autograd.Function):
    """Gives the output, and the batch's mean and biased variance. Only the compiler runs it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
        shifted, first = _shifted(x)
        var, mean = torch.var_mean(shifted, _other_dims(x), correction=0, keepdim=True)
        # An infinite variance would quietly normalize the whole channel to its bias.
        inv_std = torch.rsqrt(var + eps) + var * 0
        y = (shifted - mean) * _scale(inv_std, weight)
        statistics = (first + mean).flatten(), var.flatten()
        ctx.save_for_backward(x, weight, mean, inv_std)
        ctx.mark_non_differentiable(*statistics)
        return y if bias is None else y + bias.reshape(mean.shape), *statistics

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        x, weight, mean, inv_std = ctx.saved_tensors
        centered, size = _shifted(x)[0] - mean, x.numel() // x.shape[1]
        grad_bias = grad_y.sum(_other_dims(x), keepdim=True)
        grad_weight = (grad_y * centered).sum(_other_dims(x), keepdim=True) * inv_std
        grad_x = grad_y - centered * (grad_weight * inv_std / size) - grad_bias / size
        found = grad_x * _scale(inv_std, weight), grad_weight.flatten(), grad_bias.flatten(), None
        needed = ctx.needs_input_grad
        return tuple(each if need else None for each, need in zip(found, needed, strict=True))
