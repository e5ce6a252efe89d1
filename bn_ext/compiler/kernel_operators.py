"""The kernels as registered operators, for the compiler and for modes to see.

This module is an engine of the autograd function. The operators have no autograd kernel of their
own, so a compiled graph pays for one trip through the dispatcher at most.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import native
from ..call import BUFFERS, Call, has_buffers_to_update
from ..native import results
from ..private import checkpoints, state
from ..routing.recomputation import as_in_first_pass, may_use_running_statistics
from .registration import define, library


def _define(
    name: str, returns: str, kernel: Callable[..., Any], fake: Callable[..., Any], **schema: Any
) -> Any:
    operator = define(name, returns, torch.Tag.flexible_layout, **schema)
    library.impl(operator, kernel, "CompositeExplicitAutograd")
    library.impl(operator, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(operator, fake, lib=library)
    return operator


def _forward_kernel(input: Tensor, weight: Any, bias: Any, residual: Any, *fields: Any) -> Any:
    def run(call: Call) -> tuple[Tensor, Tensor]:
        return native.module.forward(input, weight, bias, residual, call)

    return as_in_first_pass(run, input, Call(*fields), in_operator=True)


def _forward_fake(input: Tensor, weight: Any, bias: Any, residual: Any, *fields: Any) -> Any:
    call = Call(*fields)
    return results.new_output(input, call), results.new_statistics(input, call)


def _update_kernel(statistics: Tensor, input: Tensor, *rest: Any) -> None:
    weight, bias, residual, *fields = rest

    def run(call: Call) -> None:
        native.module.update(input, weight, bias, residual, call, statistics)

    as_in_first_pass(run, input, Call(*fields), in_operator=True)


def _backward_kernel(
    grad_output: Tensor, statistics: Tensor, needed: list[bool], bias_dtype: Any, *rest: Any
) -> list[Tensor]:
    input, weight, bias, residual, *fields = rest
    saved = input, weight, bias, residual, Call(*fields), statistics
    gradients = native.module.backward(*saved, grad_output, needed, bias_dtype, None)
    return [each for each in gradients if each is not None]


def _backward_fake(
    grad_output: Tensor, statistics: Tensor, needed: list[bool], bias_dtype: Any, *rest: Any
) -> list[Tensor]:
    input, weight, _, _, *fields = rest
    gradients = results.new_gradients(input, weight, Call(*fields), needed, bias_dtype)
    return [each for each in gradients if each is not None]


_PAIR = "(Tensor, Tensor)"
train_forward = _define("train_forward", _PAIR, _forward_kernel, _forward_fake, mutates=True)
evaluate_forward = _define("evaluate_forward", _PAIR, _forward_kernel, _forward_fake)
update = _define(
    "update", "()", _update_kernel, lambda *_: None, mutates=True, leading="Tensor statistics, "
)
gradients = _define(
    "backward",
    "Tensor[]",
    _backward_kernel,
    _backward_fake,
    leading="Tensor grad_output, Tensor statistics, bool[] needed, ScalarType? bias_dtype, ",
)


def forward(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, call: Call
) -> tuple[Tensor, Tensor]:
    operands = input, weight, bias, residual
    if not has_buffers_to_update(call):
        return evaluate_forward(*operands, *call)
    if not (state.is_mode_tracing() and checkpoints.is_in_traced_checkpoint()):
        return train_forward(*operands, *call)
    # The compiler would recompute the operator from the buffers as they are by then.
    if may_use_running_statistics(input, call):
        with checkpoints.never_recomputed():
            return train_forward(*operands, *call)
    output, statistics = evaluate_forward(*operands, *_without_buffers(call))
    update(statistics, input, None, None, None, *call._replace(allow_single_element=False))
    return output, statistics


def _without_buffers(call: Call) -> Call:
    return call._replace(**dict.fromkeys(BUFFERS))  # type: ignore[arg-type]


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
    _: None,
) -> tuple[Tensor | None, ...]:
    # Backward reads no buffer, and the compiler would keep a copy of each one that it is given.
    call = _without_buffers(call)
    needed = list(needed[:4])
    operands = input, weight, bias, residual
    found = gradients(grad_output, statistics, needed, bias_dtype, *operands, *call)
    return results.in_their_places(found, needed)
