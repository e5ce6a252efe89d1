"""Sends a call down one of three routes: to the kernels, to the compiler, or to plain torch.

An ordinary eager call never comes here: the native module's `try_layer` or `try_call` takes it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import native
from ..call import Call
from ..compiler import kernel_operators
from ..compiler.operators import record
from ..explanation import note_fallback
from ..plain.fallback import run_in_plain_torch
from ..private import state
from ..recipes import recorder
from ..sync.engine import SyncEngine
from . import checks
from .autograd import differentiate
from .obstacles import needs_gradient, obstacle, refuse_inference_tensors
from .recomputation import as_in_first_pass


def run(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    group: Any = None,
) -> Tensor:
    """`group` is the process group that synchronizes the statistics, if any."""
    if call.lengths is not None:
        call = call._replace(lengths=_as_lengths(call.lengths, input))
    if residual is not None:
        residual = _as_residual(residual, input)
    if not is_dynamo_compiling():
        return _run_eagerly(input, weight, bias, residual, call, group)
    if group is not None:
        return _run_outside_graphs(input, weight, bias, residual, call, group)
    return record(input, weight, bias, residual, call)


def _run_eagerly(*arguments: Any) -> Tensor:
    if (saving_memory := recorder.current()) is not None:
        return saving_memory.run_norm(_route, *arguments)
    return _route(*arguments)


_run_outside_graphs = state.outside_compiled_graphs(_run_eagerly)


def _as_lengths(lengths: Tensor | Sequence[int], input: Tensor) -> Tensor:
    """Lengths often stay in a list or on the CPU, where packed sequences want them."""
    if not isinstance(lengths, Tensor):
        lengths = torch.tensor(lengths, device="cpu", dtype=None if len(lengths) else torch.int64)
    if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool:
        raise TypeError(f"lengths must be integers, not {lengths.dtype}")
    if lengths.dtype == torch.int64 and lengths.device == input.device:
        return lengths
    return lengths.to(input.device, torch.int64)


def _as_residual(residual: Tensor, input: Tensor) -> Tensor:
    """FSDP's mixed precision widens a norm's input to float32, but not its keyword arguments."""
    is_half = isinstance(residual, Tensor) and residual.dtype in checks.HALF_DTYPES
    return residual.float() if is_half and input.dtype == torch.float32 else residual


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
    if group is None and (output := native.module.try_call(*operands, call)) is not None:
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
            except native.module.Refusal as refusal:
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
        return native.module.infer(input, weight, bias, residual, call)
    engine = native.module if group is None else SyncEngine(group)
    return differentiate(input, weight, bias, residual, call, engine)
