"""The update of the running statistics, as in csrc/core/epilogue.h. TorchScript compiles this."""

from functools import partial

import torch
from torch import Tensor

from bn_ext._spec.call import Call
from bn_ext._torch.state import write_buffer


def advance(
    mean: Tensor,
    var: Tensor,
    size: Tensor,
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


def store(
    call: Call, mean: Tensor | None, var: Tensor | None, batches: Tensor, is_repeat: bool
) -> None:
    """A repeat runs the same operators to no effect, as selective checkpointing requires."""
    _copy(call.running_mean, mean, is_repeat)
    _copy(call.running_var, var, is_repeat)
    counter = call.num_batches_tracked
    if counter is not None:
        # An addition, so that no count is lost between threads.
        step, times = batches.reshape(counter.shape), 0 if is_repeat else 1
        if torch.jit.is_scripting():
            counter.add_(step, alpha=times)
        else:
            write_buffer(partial(Tensor.add_, alpha=times), counter, step)


def _copy(buffer: Tensor | None, value: Tensor | None, is_repeat: bool) -> None:
    if buffer is None or value is None:
        return
    value = (buffer if is_repeat else value).reshape(buffer.shape)
    if torch.jit.is_scripting():
        buffer.copy_(value)
    else:
        write_buffer(Tensor.copy_, buffer, value)
