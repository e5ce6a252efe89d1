"""The autograd formula of the calls that the kernels take."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from bn_ext import _kernels
from bn_ext._kernels.explanation import note_fallback
from bn_ext._ops import kernel_operators
from bn_ext._ops.obstacles import obstacle, refuse_inference_tensors
from bn_ext._ops.recomputation import as_in_first_pass
from bn_ext._reference.gradients import plain_gradients
from bn_ext._spec.call import Call
from bn_ext._torch import state


class Engine(Protocol):
    """A way to reach the kernels: the native module, its registered operators, or a SyncEngine."""

    def forward(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        call: Call,
        /,
    ) -> tuple[Tensor, Tensor]: ...

    def backward(
        self,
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
        /,
    ) -> tuple[Tensor | None, ...]: ...


class BatchNormFunction(torch.autograd.Function):
    """Batch norm on the native kernels, forward and backward.

    Unlike `bn_ext.batch_norm` it has no second route: a call that the kernels cannot take raises
    `ValueError`.

    Example:
        >>> x = torch.randn(32, 8, requires_grad=True)
        >>> bn_ext.BatchNormFunction.apply(x, None, None, training=True).shape
        torch.Size([32, 8])
    """

    @classmethod
    @state.outside_compiled_graphs
    def apply(
        cls,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """Takes the arguments of `torch.nn.functional.batch_norm`, with (N, C, *) input."""
        call = Call(
            running_mean=running_mean,
            running_var=running_var,
            training=training,
            update=training,
            momentum=momentum,
            eps=eps,
        )
        output = _kernels.module.try_call(input, weight, bias, None, call)
        if output is not None:
            return output
        if reason := obstacle(input, weight, bias, None, call):
            raise ValueError(f"the kernels cannot take this call: {reason}")
        refuse_inference_tensors(input, weight, bias, None, call)
        if state.is_mode_watching():
            return differentiate(input, weight, bias, None, call, kernel_operators)
        return as_in_first_pass(
            lambda call: differentiate(input, weight, bias, None, call, _kernels.module),
            input,
            call,
        )

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        call: Call,
        engine: Engine,
    ) -> Tensor:
        output, statistics = engine.forward(input, weight, bias, residual, call)
        ctx.recorded = call, statistics, engine, None if bias is None else bias.dtype
        if call.activation is None and call.mask is None and call.lengths is None:
            ctx.save_for_backward(input, weight)
        elif call.activation is None:
            # Saving the padding makes changing it in place an error, not a wrong gradient.
            ctx.save_for_backward(input, weight, None, None, call.mask, call.lengths)
        else:
            # Backward works out the activation's argument again.
            ctx.save_for_backward(input, weight, bias, residual, call.mask, call.lengths)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        call, statistics, engine, bias_dtype = ctx.recorded
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad
        passes_on = False
        if len(saved) == 2:
            input, weight = saved
            bias = residual = None
            # With nothing between the sum and the output, the residual's gradient is the output's.
            if passes_on := needed[3]:
                needed = (*needed[:3], False)
        else:
            input, weight, bias, residual, mask, lengths = saved
            if mask is not call.mask or lengths is not call.lengths:
                call = call._replace(mask=mask, lengths=lengths)
        # Backward's surroundings may differ from forward's, so it chooses a route of its own.
        arguments = input, weight, bias, residual, call, statistics, grad_output, needed, bias_dtype
        reason: str | None = None
        if is_grad_enabled():
            reason = "backward is building a graph"
        elif (
            is_dynamo_compiling()
            or engine is kernel_operators
            or not _kernels.module.is_unwatched()
        ):
            engine, reason = _watched_engine(engine, *arguments)
        if reason is None:
            try:
                gradients = engine.backward(
                    input,
                    weight,
                    bias,
                    residual,
                    call,
                    statistics,
                    grad_output,
                    needed,
                    bias_dtype,
                    None,
                )
            except _kernels.module.Refusal as refusal:
                reason = str(refusal)
        if reason is not None:
            note_fallback(reason)
            gradients = plain_gradients(*arguments, group=getattr(engine, "group", None))
        grad_input, grad_weight, grad_bias, grad_residual = gradients
        grad_residual = grad_output if passes_on else grad_residual
        return grad_input, grad_weight, grad_bias, grad_residual, None, None


differentiate = state.lean_apply(BatchNormFunction)


def _watched_engine(
    engine: Any, input: Any, weight: Any, bias: Any, residual: Any, call: Call, *rest: Any
) -> tuple[Any, str | None]:
    """The engine to use while a tool is watching, and why there is none, if so."""
    _, grad_output, *_ = rest
    if getattr(engine, "is_traced", False):
        return engine, None
    if hasattr(engine, "group"):
        reason = "a graph is being traced" if state.is_mode_tracing() else None
        return engine, reason or obstacle(grad_output, input, weight, residual, call)
    # The compiler traces with tensors of its own kinds.
    if is_dynamo_compiling() or state.is_mode_tracing():
        return kernel_operators, None
    engine = kernel_operators if state.is_mode_watching() else _kernels.module
    return engine, obstacle(grad_output, input, weight, residual, call)
