"""The choice between the three routes: a compiler's graph, the kernels, and the reference."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from bn_ext import _kernels
from bn_ext._graph.record import record
from bn_ext._kernels.connection import draw_dropout_key
from bn_ext._kernels.explanation import note_fallback
from bn_ext._kernels.obstacles import obstacle
from bn_ext._ops import kernel_operators
from bn_ext._ops.autograd import differentiate
from bn_ext._ops.recomputation import as_in_first_pass
from bn_ext._ops.sync_engine import SyncEngine
from bn_ext._reference import run as reference
from bn_ext._spec import checks
from bn_ext._spec.call import Call
from bn_ext._torch import modes


def route(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    group: Any,
    may_fall_back: bool = True,
) -> Tensor:
    """Runs a call with dense input on the first route that can take it.

    Unless it `may_fall_back` to the reference, a call that the kernels cannot take raises.
    """
    operands = input, weight, bias, residual
    if is_dynamo_compiling():
        return record(*operands, call, group)

    # An ordinary call, which the native module recognizes and finishes by itself.
    if group is None:
        output = _kernels.module.try_call(*operands, call, differentiate)
        if output is not None:
            return output

    if torch.jit.is_tracing():
        raise RuntimeError("bn_ext does not support TorchScript. Call bn_ext.revert(model) first.")
    reason = obstacle(*operands, *call)
    if reason is None and group is not None and modes.is_mode_tracing():
        reason = "a graph is being traced"
    if reason is None and call.training:
        _refuse_inference_tensors(input, weight, bias, residual, call)
    if reason is None and call.dropout:
        call = call._replace(dropout_key=draw_dropout_key(device=input.device))

    # A mode has to see the kernels as operators. Those take care of recomputation themselves.
    if reason is None and group is None and modes.is_mode_watching():
        checks.check_extras(input, residual, call)
        if checks.is_ordinary(input, weight, bias, call, synchronized=False):
            return differentiate(*operands, call, kernel_operators)
        reason = "the arguments are not the usual ones"

    run = functools.partial(_run, operands, group, reason, may_fall_back)
    return as_in_first_pass(run, input, call)


def _run(
    operands: Any, group: Any, reason: str | None, may_fall_back: bool, call: Call, is_repeat: bool
) -> Tensor:
    """Runs the call on the kernels, unless there is a `reason` not to or they refuse it."""
    if reason is None:
        arguments: Any = *operands, call._replace(update=False) if is_repeat else call
        try:
            if group is not None:
                return differentiate(*arguments, SyncEngine(group))
            if _needs_gradient(*operands):
                return differentiate(*arguments, _kernels.module)
            return _kernels.module.infer(*arguments)
        except _kernels.module.Refusal as refusal:
            reason = str(refusal)
    if not may_fall_back:
        raise ValueError(f"the kernels cannot take this call: {reason}")
    input, weight, bias, residual = operands
    output = reference.run(input, weight, bias, residual, call, group, is_repeat)
    note_fallback(reason)
    return output


def _needs_gradient(*operands: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(each, Tensor) and each.requires_grad for each in operands
    )


def _refuse_inference_tensors(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, call: Call
) -> None:
    """Autograd refuses to save them too, but only after forward has updated the buffers."""
    saved = input, weight, call.mask, call.lengths, residual if call.activation else None
    if _needs_gradient(input, weight, bias, residual) and any(
        isinstance(each, Tensor) and each.is_inference() for each in saved
    ):
        raise RuntimeError(
            "Inference tensors cannot be saved for backward. Clone the tensor outside of "
            "inference mode, or call the layer under torch.no_grad()."
        )
