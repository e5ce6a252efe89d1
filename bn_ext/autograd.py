"""The autograd formula."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import dispatch, kernels, native, reference
from .call import Call
from .explanation import note_fallback
from .kernels import Engine, Gradients, Saved


class BatchNormFunction(torch.autograd.Function):
    """Batch norm on the native kernels, forward and backward.

    `apply` takes the arguments of `torch.nn.functional.batch_norm`. Unlike `bn_ext.batch_norm` it
    has no second path: a call that the kernels cannot take raises `ValueError`.
    """

    @classmethod
    @dispatch.outside_compiled_graphs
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
        if reason := dispatch.obstacle(input):
            raise ValueError(f"the kernels cannot take this call: {reason}")
        call = Call(running_mean, running_var, training=training, momentum=momentum, eps=eps)
        return differentiate(input, weight, bias, None, call, kernels)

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
        ctx.context = call, statistics, engine, None if bias is None else bias.dtype
        if call.activation is not None:
            ctx.save_for_backward(input, weight, bias, residual, call.mask, call.lengths)
        elif call.mask is not None or call.lengths is not None:
            # Changing the padding in place is then an error, not a wrong gradient.
            ctx.save_for_backward(input, weight, None, None, call.mask, call.lengths)
        else:
            ctx.save_for_backward(input, weight)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        call, statistics, engine, bias_dtype = ctx.context
        tensors, needed = ctx.saved_tensors, ctx.needs_input_grad
        if len(tensors) > 2:
            saved = *tensors[:4], call._replace(mask=tensors[4], lengths=tensors[5]), statistics
            return *_gradients(engine, saved, grad_output, needed, bias_dtype), None, None
        saved = *tensors, None, None, call, statistics
        if not needed[3]:
            return *_gradients(engine, saved, grad_output, needed, bias_dtype), None, None
        # With nothing between the sum and the output, the residual's gradient is the output's.
        gradients = _gradients(engine, saved, grad_output, (*needed[:3], False), bias_dtype)
        return *gradients[:3], grad_output, None, None


differentiate = dispatch.lean_apply(BatchNormFunction)


def _gradients(
    engine: Engine,
    saved: Saved,
    grad_output: Tensor,
    needed: Sequence[bool],
    bias_dtype: torch.dtype,
) -> Gradients:
    reason: str | None = None
    if torch.is_grad_enabled():
        reason = "backward is building a graph"
    elif engine is kernels or not hasattr(engine, "traceable"):
        reason = dispatch.obstacle(grad_output)
    if reason is None:
        try:
            return engine.backward(saved, grad_output, needed, bias_dtype)
        except native.module.Refusal as refusal:
            reason = str(refusal)
    note_fallback(reason)
    return _reference_gradients(
        saved, grad_output, needed, bias_dtype, getattr(engine, "group", None)
    )


def _reference_gradients(
    saved: Saved, grad_output: Tensor, needed: Sequence[bool], bias_dtype: torch.dtype, group: Any
) -> Gradients:
    """Differentiates the plain-torch forward, so that the result can be differentiated again."""
    if not any(needed):
        return None, None, None, None
    input, weight, bias, residual, call, _ = saved
    statistics = kernels.as_table(saved[-1])
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # What was not saved is only added to the output, so its value does not matter.
        if needed[2] and bias is None:
            bias = torch.zeros_like(statistics[0, 0], dtype=bias_dtype, requires_grad=True)
        if needed[3] and residual is None:
            residual = torch.zeros_like(input, requires_grad=True)
        # Aliases keep the gradients apart when one argument is, or was computed from, another.
        aliases: list[Any] = [
            None if each is None else each.view_as(each) for each in (input, weight, bias, residual)
        ]
        input, weight, bias, residual = aliases
        output = reference.batch_norm(
            input, weight, bias, residual, call, update=False, recorded=statistics, group=group
        )
    wanted = [alias for alias, need in zip(aliases, needed, strict=False) if need]
    found = torch.autograd.grad(output, wanted, grad_output, create_graph=create_graph)
    return kernels.as_gradients(found, needed)
