"""Allocates the results of a call, and runs the native kernels on them."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, empty_like, float64

from . import native
from .call import Call, ghost_batch_count
from .dispatch import is_recomputing
from .layout import is_standard, output_format, walkable, with_walkable_mask

# Of the input, the weight, the bias and the residual.
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]
# The count, mean and biased variance of each channel in each ghost batch, in float64. On the CPU,
# plain bytes spare a small call a tenth of its time.
Statistics = Tensor | bytearray
# What backward has of its forward: input, weight, bias, residual, call and statistics. Bias and
# residual matter only under an activation.
Saved = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Call, Any]


class Engine(Protocol):
    """A way to reach the kernels: this module, the registered operators, or a process group."""

    def forward(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        call: Call,
    ) -> tuple[Tensor, Statistics]: ...

    def backward(
        self, saved: Saved, grad_output: Tensor, needed: Sequence[bool], bias_dtype: torch.dtype
    ) -> Gradients: ...


def new_output(input: Tensor, call: Call) -> Tensor:
    if input.is_contiguous() or is_standard(input, call.channel_dim):
        return empty_like(input)
    return empty_like(input, memory_format=output_format(input, call.channel_dim))


def new_table(input: Tensor, call: Call) -> Tensor:
    shape = input.shape
    groups = ghost_batch_count(shape[0], call)
    return input.new_empty(groups, 3, shape[call.channel_dim], dtype=float64)


def new_statistics(input: Tensor, call: Call) -> Statistics:
    if input.is_cpu and call.ghost_batch_size is None:
        return bytearray(3 * 8 * input.shape[call.channel_dim])
    return new_table(input, call)


def as_table(statistics: Statistics) -> Tensor:
    if isinstance(statistics, Tensor):
        return statistics
    return torch.frombuffer(statistics, dtype=float64).view(1, 3, -1)


def as_gradients(results: Sequence[Any], needed: Sequence[bool]) -> Gradients:
    """From results that leave out the gradients that are not needed."""
    found = iter(results)
    return tuple(next(found) if need else None for need in needed[:4])  # type: ignore[return-value]


def new_gradients(saved: Saved, needed: Sequence[bool], bias_dtype: torch.dtype) -> Gradients:
    input, weight, _, _, call, _ = saved
    grad_bias = None
    if needed[2] and weight is not None:
        grad_bias = empty_like(weight)
    elif needed[2]:
        grad_bias = input.new_empty(input.shape[call.channel_dim], dtype=bias_dtype)
    return (
        new_input_gradient(input, call) if needed[0] else None,
        empty_like(weight) if needed[1] and weight is not None else None,
        grad_bias,
        new_input_gradient(input, call) if needed[3] else None,
    )


def new_input_gradient(input: Tensor, call: Call) -> Tensor:
    # In the input's own layout, which is the one that its producer works in.
    return empty_like(input) if input.ndim <= 3 else new_output(input, call)


def run_forward(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    output: Tensor | None,
    statistics: Statistics | None,
    rank_statistics: Tensor | None = None,
) -> None:
    if input.ndim > 3:
        input, residual = walkable(input, call.channel_dim), walkable(residual, call.channel_dim)
        call = with_walkable_mask(call)
    update = call.training and not is_recomputing()
    native.module.forward(
        input, weight, bias, residual, call, output, statistics, rank_statistics, update
    )


def run_backward(
    saved: Saved, grad_output: Tensor, gradients: Gradients, gradient_sums: Tensor | None = None
) -> None:
    if grad_output.ndim > 3:
        input, weight, bias, residual, call, statistics = saved
        input, residual = walkable(input, call.channel_dim), walkable(residual, call.channel_dim)
        grad_output = walkable(grad_output, call.channel_dim)
        saved = input, weight, bias, residual, with_walkable_mask(call), statistics
    native.module.backward(*saved, grad_output, *gradients, gradient_sums)


def forward(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, call: Call
) -> tuple[Tensor, Statistics]:
    """Returns the output, and the statistics that it was normalized with."""
    output = new_output(input, call)
    statistics = new_statistics(input, call)
    run_forward(input, weight, bias, residual, call, output, statistics)
    return output, statistics


def infer(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, call: Call
) -> Tensor:
    """Forward when no backward will follow."""
    output = new_output(input, call)
    statistics = new_statistics(input, call) if call.training else None
    run_forward(input, weight, bias, residual, call, output, statistics)
    return output


def backward(
    saved: Saved, grad_output: Tensor, needed: Sequence[bool], bias_dtype: torch.dtype
) -> Gradients:
    gradients = new_gradients(saved, needed, bias_dtype)
    run_backward(saved, grad_output, gradients)
    return gradients
