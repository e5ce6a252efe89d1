"""Allocates the results of a call, and runs the native kernels on them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, empty_like, float64

from . import native
from .call import Call, ghost_batch_count
from .dispatch import is_recomputing
from .layout import flatten, flatten_mask, output_format

# Of the input, the weight, the bias and the residual.
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]


class Saved(NamedTuple):
    """What backward has of its forward. Bias and residual matter only under an activation."""

    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    statistics: Tensor
    call: Call


class Engine(Protocol):
    """A way to reach the kernels: this module, the registered operators, or a process group."""

    def forward(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        call: Call,
    ) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, saved: Saved, grad_output: Tensor, needed: Sequence[bool], bias_dtype: torch.dtype
    ) -> Gradients: ...


def new_output(input: Tensor, call: Call) -> Tensor:
    if input.is_contiguous():
        return empty_like(input)
    return empty_like(input, memory_format=output_format(input, call.channel_dim))


def new_statistics(input: Tensor, call: Call) -> Tensor:
    """Room for the count, mean and biased variance of each channel in each ghost batch."""
    shape = input.shape
    groups = 1 if call.ghost_batch_size is None else ghost_batch_count(shape[0], call)
    return input.new_empty(groups, 3, shape[call.channel_dim], dtype=float64)


def new_gradients(saved: Saved, needed: Sequence[bool], bias_dtype: torch.dtype) -> Gradients:
    input, weight = saved.input, saved.weight
    grad_bias = None
    if needed[2] and weight is not None:
        grad_bias = empty_like(weight)
    elif needed[2]:
        grad_bias = input.new_empty(input.shape[saved.call.channel_dim], dtype=bias_dtype)
    return (
        new_input_gradient(input, saved.call) if needed[0] else None,
        empty_like(weight) if needed[1] and weight is not None else None,
        grad_bias,
        new_input_gradient(input, saved.call) if needed[3] else None,
    )


def new_input_gradient(input: Tensor, call: Call) -> Tensor:
    # In the input's own layout, which is the one that its producer works in.
    return empty_like(input) if input.dim() <= 3 else new_output(input, call)


def run_forward(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    output: Tensor | None,
    statistics: Tensor | None,
    rank_statistics: Tensor | None = None,
) -> None:
    if input.dim() > 3:
        call = flatten_mask(call, input)
        input, residual, output = flatten(call, input, residual, output)
    update = not is_recomputing()
    native.module.forward(
        input, weight, bias, residual, call, output, statistics, rank_statistics, update
    )


def run_backward(
    saved: Saved, grad_output: Tensor, gradients: Gradients, gradient_sums: Tensor | None = None
) -> None:
    input, weight, bias, residual, statistics, call = saved
    if input.dim() > 3:
        call = flatten_mask(call, input)
        input, residual, grad_output, grad_input, grad_residual = flatten(
            call, input, residual, grad_output, gradients[0], gradients[3]
        )
        gradients = (grad_input, gradients[1], gradients[2], grad_residual)
    native.module.backward(
        input, weight, bias, residual, call, statistics, grad_output, *gradients, gradient_sums
    )


def forward(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, call: Call
) -> tuple[Tensor, Tensor]:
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
