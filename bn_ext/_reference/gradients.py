"""Backward in plain torch, for a forward that the kernels ran."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bn_ext._kernels.allocation import in_their_places
from bn_ext._reference import formula
from bn_ext._spec.call import Call


def plain_gradients(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    statistics: Tensor,
    grad_output: Tensor,
    needed: Sequence[bool],
    bias_dtype: torch.dtype | None,
    group: Any,
) -> tuple[Tensor | None, ...]:
    """Differentiates the formula, so that the result can be differentiated again."""
    if not any(needed):
        return None, None, None, None
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # What was not saved is only added to the output, so its value does not matter.
        if needed[2] and bias is None:
            bias = torch.zeros_like(statistics[0, 0], dtype=bias_dtype)
        if needed[3] and residual is None:
            residual = torch.zeros_like(input)
        operands = list(map(_differentiable, (input, weight, bias, residual), needed))
        input, weight, bias, residual = operands
        call = call._replace(update=False)
        output = formula.batch_norm(
            input, weight, bias, residual, call, recorded=statistics, group=group
        )
    wanted = [operand for operand, need in zip(operands, needed, strict=False) if need]
    found = torch.autograd.grad(output, wanted, grad_output, create_graph=create_graph)
    return in_their_places(found, needed)


def _differentiable(operand: Any, is_needed: bool) -> Any:
    if not is_needed:
        return operand
    # An alias keeps the gradients apart when one operand is, or was computed from, another. An
    # operand may also have stopped requiring a gradient since forward.
    return operand.view_as(operand) if operand.requires_grad else operand.detach().requires_grad_()
