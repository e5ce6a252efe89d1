"""The autograd function of the calls that the kernels take.

An engine is its way to reach them: the native module, `kernel_operators`, or a `SyncEngine`. Each
has the `forward` and the `backward` that bn_ext/_C.pyi describes.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from bn_ext import _kernels
from bn_ext._kernels.explanation import note_fallback
from bn_ext._kernels.obstacles import obstacle
from bn_ext._ops import kernel_operators
from bn_ext._ops.gradients import differentiable_gradients
from bn_ext._spec.call import Call
from bn_ext._torch import autograd, modes


class BatchNormKernels(torch.autograd.Function):
    """A norm on the kernels.

    It saves the same tensors with every engine, since a checkpoint's passes may use two.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        call: Call,
        engine: Any,
    ) -> Tensor:
        output, statistics = engine.forward(input, weight, bias, residual, call)
        # Backward finds the bias's values in `statistics`, so the bias may change until then.
        ctx.recorded = call, statistics, engine, bias
        # Saving the padding makes changing it in place an error, not a wrong gradient.
        if not (call.training or needs_input(call, ctx.needs_input_grad)):
            ctx.save_for_backward(output if call.activation else None, call.mask, call.lengths)
        elif call.activation is not None:
            ctx.save_for_backward(input, weight, residual, call.mask, call.lengths)
        elif call.mask is None and call.lengths is None:
            ctx.save_for_backward(input, weight)
        else:
            ctx.save_for_backward(input, weight, None, call.mask, call.lengths)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        call, statistics, engine, bias = ctx.recorded
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad
        residual, is_output = None, False
        if len(saved) == 2:
            input, weight = saved
        else:
            *operands, mask, lengths = saved
            if mask is not call.mask or lengths is not call.lengths:
                call = call._replace(mask=mask, lengths=lengths)
            if len(operands) == 3:
                input, weight, residual = operands
            else:
                # Without an activation the values do not matter, and the gradient has the shape.
                is_output = operands[0] is not None
                input, weight = operands[0] if is_output else grad_output, None
        # With nothing between the sum and the output, the residual's gradient is the output's.
        if passes_on := needed[3] and _ends_with_the_sum(call):
            needed = (*needed[:3], False)

        # Backward's surroundings may differ from forward's, so it chooses its own way.
        reason: str | None = None
        if is_grad_enabled():
            reason = "backward is building a graph"
        elif (
            is_dynamo_compiling()
            or engine is kernel_operators
            or not _kernels.module.is_unwatched()
        ):
            engine, reason = _watched_engine(engine, grad_output, input, weight, residual, *call)
        if reason is None:
            try:
                gradients = engine.backward(
                    input,
                    weight,
                    None,
                    residual,
                    call,
                    statistics,
                    grad_output,
                    needed,
                    None if bias is None else bias.dtype,
                    None,
                    is_output,
                )
            except _kernels.module.Refusal as refusal:
                reason = str(refusal)
        if reason is not None:
            note_fallback(reason)
            group = getattr(engine, "group", None)
            gradients = differentiable_gradients(
                input,
                weight,
                bias,
                residual,
                call,
                statistics,
                grad_output,
                needed,
                is_output,
                group,
            )
        grad_input, grad_weight, grad_bias, grad_residual = gradients
        grad_residual = grad_output if passes_on else grad_residual
        return grad_input, grad_weight, grad_bias, grad_residual, None, None


differentiate = autograd.lean_apply(BatchNormKernels)


def needs_input(call: Call, needed: tuple[bool, ...]) -> bool:
    """Whether backward needs the input's values, for the `needed` gradients of the operands."""
    if call.training or needed[1]:
        return True
    # A ReLU's output tells where its gradient passes, and the next layer keeps that anyway.
    has_gate_in_output = call.activation == "relu" and not (needed[2] or call.dropout)
    return call.activation is not None and not has_gate_in_output


def _ends_with_the_sum(call: Call) -> bool:
    is_padded = call.mask is not None or call.lengths is not None
    return call.activation is None and not (is_padded or call.dropout)


def _watched_engine(engine: Any, *arguments: Any) -> tuple[Any, str | None]:
    """The engine to use while a tool is watching, and why there is none, if so."""
    if getattr(engine, "is_traced", False):
        return engine, None
    if hasattr(engine, "group"):
        reason = "a graph is being traced" if modes.is_mode_tracing() else None
        return engine, reason or obstacle(*arguments)
    # The compiler traces with tensors of its own kinds.
    if is_dynamo_compiling() or modes.is_mode_tracing():
        return kernel_operators, None
    engine = kernel_operators if modes.is_mode_watching() else _kernels.module
    return engine, obstacle(*arguments)
