"""Checks a call that the kernels do not take, and hands it to `reference`."""

from typing import Any

import torch
from torch import Tensor

from . import checks, dispatch, reference
from .call import Call


def run_on_operators(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    group: Any = None,
    *,
    compiling: bool,
) -> Tensor:
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor, not {type(input).__name__}")
    # The compiler folds only stock's operator into the weights before it.
    infers = compiling and not (call.training or torch.is_grad_enabled())
    as_stock = infers or dispatch.must_emit_stock_operator()
    # A trace would record the checks themselves.
    if compiling or not torch.jit.is_tracing():
        checks.check_extras(input, residual, call)
        if not compiling and dispatch.can_read_values():
            checks.check_length_range(input, call)
        if not checks.is_ordinary(input, weight, bias, call, synchronized=group is not None):
            checks.ask_stock(input, weight, bias, call)
            as_stock = True
    update = compiling or not dispatch.is_recomputing()
    return reference.batch_norm(input, weight, bias, residual, call, update, as_stock, group=group)
