"""Backward in PyTorch's operators, for a forward that the kernels ran."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bn_ext._kernels.allocation import in_their_places
from bn_ext._ops import kernel_operators
from bn_ext._reference import formula
from bn_ext._reference.surroundings import surround
from bn_ext._spec.activations import activate
from bn_ext._spec.call import Call, dropout_alone, has_stock_statistics
from bn_ext._torch import modes


def differentiable_gradients(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    statistics: Tensor,
    grad_output: Tensor,
    needed: Sequence[bool],
    input_is_output: bool,
    group: Any,
) -> tuple[Tensor | None, ...]:
    """Runs forward again and differentiates it, so that the result can be differentiated too."""
    if not any(needed):
        return None, None, None, None
    create_graph = torch.is_grad_enabled()
    if input_is_output:
        grad_output = grad_output.masked_fill(input <= 0, 0)
        call = call._replace(activation=None)
    # Only the gradient can belong to a torch.func transform, as in vmap over autograd.grad.
    with torch.enable_grad(), modes.without_transforms():
        if not call.training and weight is None:
            weight = statistics[-1, 2]
        # What is only scaled and added to the output was not saved, and its values do not matter.
        if not (call.training or needed[1] or call.activation):
            input = torch.zeros(input.shape, dtype=input.dtype, device=input.device)
        if needed[3] and residual is None:
            residual = torch.zeros_like(input)
        operands = list(map(_differentiable, (input, weight, bias, residual), needed))
        output = _forward(*operands, call=call, statistics=statistics, group=group)
    wanted = [operand for operand, need in zip(operands, needed, strict=False) if need]
    found = torch.autograd.grad(output, wanted, grad_output, create_graph=create_graph)
    return in_their_places(found, needed)


def _differentiable(operand: Any, is_needed: bool) -> Any:
    if not is_needed:
        return operand
    # An alias keeps the gradients apart when one operand is, or was computed from, another. An
    # operand may also have stopped requiring a gradient since forward.
    return operand.view_as(operand) if operand.requires_grad else operand.detach().requires_grad_()


def _forward(*operands: Any, call: Call, statistics: Tensor, group: Any) -> Tensor:
    input, weight, bias, residual = operands
    follows = call.activation not in (None, "relu_first")
    bare = call._replace(update=False, dropout=0.0, activation=None if follows else call.activation)

    def normalized(weight: Tensor | None, bias: Tensor | None) -> Tensor:
        normalize = functools.partial(_normalize, weight, bias, bare, statistics, group)
        return surround(normalize, input, residual, bare)

    output = normalized(weight, bias)
    if follows:
        # The activation must see what it saw in forward, even if the parameters have changed.
        with torch.no_grad():
            change = normalized(statistics[-1, 2], statistics[-1, 1]) - output
        output = activate(output + change, call.activation, call.negative_slope)
    return output * _dropout_factors(input, call) if call.dropout else output


def _normalize(
    weight: Any, bias: Any, call: Call, statistics: Tensor, group: Any, x: Tensor
) -> Tensor:
    """On stock's operator where that is as accurate, since its derivatives are much faster."""
    has_many_values = x.numel() > 2 * x.shape[1]
    if group is not None or not (has_stock_statistics(call) and has_many_values and call.eps > 0):
        return formula.normalize(x, weight, bias, call, recorded=statistics, group=group)
    dtype = torch.promote_types(x.dtype, torch.float32)
    _, mean, var = statistics[0]
    center = mean.to(dtype)
    rest, var = (None if call.training else each.to(dtype) for each in (mean - center, var))
    weight, bias = (None if each is None else each.to(dtype) for each in (weight, bias))
    centered = x - center.view(-1, *[1] * (x.dim() - 2))
    return F.batch_norm(centered, rest, var, weight, bias, call.training, 0.0, call.eps)


def _dropout_factors(input: Tensor, call: Call) -> Tensor:
    """What forward's dropout multiplied each element by."""
    dtype = torch.promote_types(input.dtype, torch.float32)
    ones = input.new_ones(input.shape, dtype=dtype)
    identity = dropout_alone(ones, call.dropout)._replace(dropout_key=call.dropout_key)
    return kernel_operators.evaluate_forward(ones, None, None, None, *identity)[0]
