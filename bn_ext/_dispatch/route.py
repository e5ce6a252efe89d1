"""Sends a call down one of three routes: to the kernels, to the compiler, or to plain torch.

An ordinary eager call never comes here: the native module's `try_layer` or `try_call` takes it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from bn_ext import _kernels
from bn_ext._dispatch import arguments, jagged
from bn_ext._graph.operators import record
from bn_ext._kernels.explanation import note_fallback
from bn_ext._memory import recorder
from bn_ext._ops import kernel_operators
from bn_ext._ops.autograd import differentiate
from bn_ext._ops.obstacles import needs_gradient, obstacle, refuse_inference_tensors
from bn_ext._ops.recomputation import as_in_first_pass
from bn_ext._ops.sync_engine import SyncEngine
from bn_ext._reference.fallback import run_in_plain_torch
from bn_ext._spec import checks
from bn_ext._spec.call import Call
from bn_ext._torch import state


def run(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    group: Any = None,
) -> Tensor:
    """`group` is the process group that synchronizes the statistics, if any."""
    if getattr(input, "is_nested", False) and input.layout == torch.jagged:
        return jagged.run_on_values(run, input, weight, bias, residual, call, group)
    if call.mask is not None and isinstance(call.mask, Tensor):
        call = call._replace(mask=arguments.as_mask(call.mask, input, call.channel_dim))
    if call.lengths is not None:
        call = call._replace(lengths=arguments.as_lengths(call.lengths, input))
    if residual is not None:
        residual = arguments.as_residual(residual, input)
    if not is_dynamo_compiling():
        return _run_eagerly(input, weight, bias, residual, call, group)
    output = record(input, weight, bias, residual, call, group)
    return (
        _run_outside_graphs(input, weight, bias, residual, call, group)
        if output is None
        else output
    )


def _run_eagerly(*given: Any) -> Tensor:
    if (saving_memory := recorder.current()) is not None:
        return saving_memory.run_norm(_route, *given)
    return _route(*given)


_run_outside_graphs = state.outside_compiled_graphs(_run_eagerly)


def _route(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    group: Any,
) -> Tensor:
    """Whatever mode is active, the kernels' route saves the same tensors. A checkpoint needs that,
    since a mode may be active in only one of its passes."""
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor, not {type(input).__name__}")
    operands = input, weight, bias, residual
    if group is None and (output := _kernels.module.try_call(*operands, call)) is not None:
        return output
    reason = obstacle(*operands, call)
    if reason is None:
        refuse_inference_tensors(*operands, call)
    if reason is None and state.is_mode_watching():
        if group is None:
            checks.check_extras(input, residual, call)
            if checks.is_ordinary(input, weight, bias, call, synchronized=False):
                return differentiate(*operands, call, kernel_operators)
            reason = "the arguments are not the usual ones"
        elif state.is_mode_tracing():
            reason = "a graph is being traced"

    def forward(reviewed: Call) -> Tensor:
        cause = reason
        if cause is None:
            try:
                return _run_on_kernels(*operands, reviewed, group)
            except _kernels.module.Refusal as refusal:
                cause = str(refusal)
        as_asked = reviewed._replace(update=call.update)
        is_repeat = reviewed.update != call.update
        output = run_in_plain_torch(*operands, as_asked, group, is_repeat=is_repeat)
        note_fallback(cause)
        return output

    return as_in_first_pass(forward, input, call)


def _run_on_kernels(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    group: Any,
) -> Tensor:
    if group is None and not needs_gradient(input, weight, bias, residual):
        return _kernels.module.infer(input, weight, bias, residual, call)
    engine = _kernels.module if group is None else SyncEngine(group)
    return differentiate(input, weight, bias, residual, call, engine)
