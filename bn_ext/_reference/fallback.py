"""Checks a call that the kernels do not take, and hands it to the formula."""

from typing import Any

import torch
from torch import Tensor

from bn_ext._reference import formula, stock
from bn_ext._spec import checks
from bn_ext._spec.call import Call
from bn_ext._torch import state


def run_in_plain_torch(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    group: Any = None,
    *,
    compiling: bool = False,
    is_repeat: bool = False,
) -> Tensor:
    """`is_repeat` marks the second pass of a checkpoint, which must not update again."""
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor, not {type(input).__name__}")
    # The compiler folds only stock's operator into the weights before it.
    infers = compiling and not (call.training or torch.is_grad_enabled())
    as_stock = infers or state.must_emit_stock_operator()
    if not compiling and torch.jit.is_tracing():
        # A trace would record the checks themselves.
        call = checks.with_traceable_range_check(input, call)
    else:
        checks.check_extras(input, residual, call)
        checks.check_length_range(input, call)
        if not checks.is_ordinary(input, weight, bias, call, synchronized=group is not None):
            checks.ask_stock(input, weight, bias, call)
            as_stock = True
    as_stock = as_stock and group is None and stock.can_express(call)
    return formula.batch_norm(input, weight, bias, residual, call, as_stock, is_repeat, group=group)
