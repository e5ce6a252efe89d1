"""The kernels as registered operators, for the compiler and for modes to see.

This module is an engine of the autograd function.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bn_ext import _kernels
from bn_ext._kernels import allocation
from bn_ext._ops.recomputation import as_in_first_pass, may_use_running_statistics, on_kernels
from bn_ext._ops.registration import GRADIENT_ARGUMENTS, define_kernel
from bn_ext._ops.sync_phases import apply_gradients
from bn_ext._spec.call import Call, has_buffers_to_update, without_buffers
from bn_ext._torch import checkpoints, compiler, modes


def _forward_kernel(input: Tensor, weight: Any, bias: Any, residual: Any, call: Call) -> Any:
    def run(call: Call) -> tuple[Tensor, Tensor]:
        return _kernels.module.forward(input, weight, bias, residual, call)

    return as_in_first_pass(on_kernels(run), input, call, in_operator=True)


def forward_fake(input: Tensor, weight: Any, bias: Any, residual: Any, call: Call) -> Any:
    return allocation.new_output(input, call), allocation.new_statistics(input, call)


def _update_kernel(
    statistics: Tensor, input: Tensor, weight: Any, bias: Any, residual: Any, call: Call
) -> None:
    def run(call: Call) -> None:
        _kernels.module.update(input, weight, bias, residual, call, statistics)

    as_in_first_pass(on_kernels(run), input, call, in_operator=True)


def gradients_fake(
    grad_output: Tensor, statistics: Tensor, needed: Any, bias_dtype: Any, *rest: Any
) -> list[Tensor]:
    *_, input, weight, _, _, call = rest
    found = allocation.new_gradients(input, weight, call, needed, bias_dtype)
    return [each for each in found if each is not None]


_PAIR = "(Tensor, Tensor)"
train_forward = define_kernel("train_forward", _PAIR, _forward_kernel, forward_fake, mutates=True)
evaluate_forward = define_kernel("evaluate_forward", _PAIR, _forward_kernel, forward_fake)
update = define_kernel(
    "update", "()", _update_kernel, lambda *_: None, mutates=True, leading="Tensor statistics, "
)
gradients = define_kernel(
    "backward",
    "Tensor[]",
    apply_gradients,
    gradients_fake,
    leading=f"{GRADIENT_ARGUMENTS}Tensor? gradient_sums, bool input_is_output, ",
)


def forward(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, call: Call
) -> tuple[Tensor, Tensor]:
    operands = input, weight, bias, residual
    if not has_buffers_to_update(call):
        return evaluate_forward(*operands, *call)
    if not (modes.is_mode_tracing() and checkpoints.is_in_traced_checkpoint()):
        return train_forward(*operands, *call)
    # The compiler would recompute the operator from the buffers as they are by then.
    if may_use_running_statistics(input, call):
        with compiler.never_recomputed():
            return train_forward(*operands, *call)
    output, statistics = evaluate_forward(*operands, *without_buffers(call))
    update(statistics, input, None, None, None, *call._replace(allow_single_element=False))
    return output, statistics


def backward(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    statistics: Tensor,
    grad_output: Tensor,
    needed: Sequence[bool],
    bias_dtype: torch.dtype | None,
    gradient_sums: None,
    input_is_output: bool,
) -> tuple[Tensor | None, ...]:
    needed = list(needed[:4])
    # Backward reads no buffer, and the compiler would keep a copy of each one that it is given.
    saved = input, weight, bias, residual, *without_buffers(call)
    found = gradients(
        grad_output, statistics, needed, bias_dtype, gradient_sums, input_is_output, *saved
    )
    return allocation.in_their_places(found, needed)
