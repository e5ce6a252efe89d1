"""The update of the running statistics, as in csrc/core/epilogue.h."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from bn_ext._spec.call import Call
from bn_ext._torch.modes import write_buffer


def advance(
    mean: Tensor,
    var: Tensor,
    size: Tensor | int,
    batch_mean: Tensor,
    batch_var: Tensor,
    number: Tensor | None,
    momentum: float | None,
) -> tuple[Tensor, Tensor]:
    """The running statistics after the batch with this `number`, counted from 1."""
    unbiased = (batch_var * (size / (size - 1))).to(var.dtype)
    batch_mean = batch_mean.to(mean.dtype)
    usable = (size > 1) & batch_mean.isfinite() & unbiased.isfinite()
    zero = torch.zeros_like(mean)
    if momentum is None and number is not None:
        # A mean of -0 notes that the channel skipped batch 1, and has had no usable one since.
        is_initial = (mean == 0) & (var == 1)
        factor = torch.where(is_initial & (1 / mean < 0), zero + 1, 1 / number.to(mean.dtype))
        kept_mean = torch.where(is_initial & (number == 1), -zero, mean)
    else:
        factor = torch.full_like(mean, 0.0 if momentum is None else momentum)
        kept_mean = mean
    new_mean = (1 - factor) * mean + factor * batch_mean
    new_mean = torch.where(new_mean == 0, zero, new_mean)
    new_var = (1 - factor) * var + factor * unbiased
    return torch.where(usable, new_mean, kept_mean), torch.where(usable, new_var, var)


def pooled(pool: Tensor, size: Tensor, center: Tensor, remainder: Tensor, var: Tensor) -> Tensor:
    """The pool with one more batch in it, whose mean is `center + remainder`."""
    count, mean, squares = pool[0]
    size, center, remainder, var = (x.flatten().double() for x in (size, center, remainder, var))
    gap = center + remainder - mean
    step = gap * size / (count + size).clamp(min=1)
    return torch.stack([count + size, mean + step, squares + var * size + count * step * gap])[None]


def store(
    call: Call, mean: Tensor | None, var: Tensor | None, batches: Any, is_repeat: bool = False
) -> None:
    """Writes the new running statistics, and adds `batches` to the counter.

    A repeat runs the same operators to no effect, as selective checkpointing requires.
    """
    overwrite(call.running_mean, mean, is_repeat)
    overwrite(call.running_var, var, is_repeat)
    if (counter := call.num_batches_tracked) is not None:
        # An addition, so that no count is lost between threads.
        step = batches.reshape(counter.shape) if isinstance(batches, Tensor) else batches
        write_buffer(partial(Tensor.add_, alpha=0 if is_repeat else 1), counter, step)


def overwrite(buffer: Tensor | None, value: Tensor | None, is_repeat: bool) -> None:
    if buffer is not None and value is not None:
        write_buffer(Tensor.copy_, buffer, (buffer if is_repeat else value).reshape(buffer.shape))
