"""The function, and the route that every call takes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from . import checks, dispatch, kernels, native, operators, reference
from .autograd import differentiate
from .call import Call
from .dispatch import obstacle
from .explanation import note_fallback
from .sync import SyncEngine


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    num_batches_tracked: Tensor | None = None,
    mask: Tensor | None = None,
    lengths: Tensor | Sequence[int] | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    channel_dim: int = 1,
    ghost_batch_size: int | None = None,
    allow_single_element: bool = False,
    frozen: bool = False,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, with the extras of `bn_ext.BatchNorm1d` by keyword.

    Training adds to `num_batches_tracked`, which `momentum=None` needs for its average.
    """
    if isinstance(input, torch.fx.Proxy):
        arguments = dict(locals())
        return input.tracer.create_proxy("call_function", batch_norm, (), arguments)  # type: ignore[return-value]
    training = training and not frozen
    if is_grad_enabled() and (
        getattr(running_mean, "requires_grad", False)
        or getattr(running_var, "requires_grad", False)
    ):
        raise RuntimeError(
            "batch norm is not differentiable with respect to its running statistics"
        )
    if training and momentum is None and num_batches_tracked is None and running_mean is not None:
        raise TypeError("momentum=None needs num_batches_tracked")
    call = Call(
        running_mean,
        running_var,
        num_batches_tracked,
        mask,
        None if lengths is None else as_lengths(lengths, input),
        training,
        momentum,
        eps,
        activation,
        negative_slope,
        channel_dim,
        ghost_batch_size,
        allow_single_element,
    )
    return run(input, weight, bias, residual, call)


def as_lengths(lengths: Tensor | Sequence[int], input: Tensor) -> Tensor:
    """Lengths often stay in a list or on the CPU, where packed sequences want them."""
    if not isinstance(lengths, Tensor):
        lengths = torch.tensor(lengths, device="cpu", dtype=None if len(lengths) else torch.int64)
    if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool:
        raise TypeError(f"lengths must be integers, not {lengths.dtype}")
    if lengths.dtype == torch.int64 and lengths.device == input.device:
        return lengths
    return lengths.to(input.device, torch.int64)


def run(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    group: Any = None,
) -> Tensor:
    """Normalizes on the kernels if they can take the call. `group` synchronizes the statistics."""
    if is_dynamo_compiling():
        return _run_compiled(input, weight, bias, residual, call, group)
    reason = obstacle(input)
    if reason is None:
        try:
            if group is not None:
                return differentiate(input, weight, bias, residual, call, SyncEngine(group))
            if is_grad_enabled() and (
                input.requires_grad
                or (weight is not None and weight.requires_grad)
                or (bias is not None and bias.requires_grad)
                or (residual is not None and residual.requires_grad)
            ):
                return differentiate(input, weight, bias, residual, call, kernels)
            return kernels.infer(input, weight, bias, residual, call)
        # Arguments of the wrong kind can fail on the way to the binding. The checks name them.
        except (
            native.module.Refusal,
            ArithmeticError,
            AttributeError,
            IndexError,
            TypeError,
        ) as refusal:
            reason = str(refusal)
    output = _run_reference(input, weight, bias, residual, call, group)
    note_fallback(reason)
    return output


def _run_compiled(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    group: Any,
) -> Tensor:
    if group is not None:
        return _run_eagerly(input, weight, bias, residual, call, group)
    checks.check_extras(input, residual, call)
    tensors = (weight, bias, residual, call.running_mean, call.running_var, call.mask, call.lengths)
    if dispatch.compiled_obstacle(call.training, input, *tensors) or not checks.is_ordinary(
        input, weight, bias, call, synchronized=False
    ):
        return _run_reference(input, weight, bias, residual, call, None)
    return operators.batch_norm(input, weight, bias, residual, call)


_run_eagerly = dispatch.outside_compiled_graphs(run)


def _run_reference(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    group: Any,
) -> Tensor:
    as_stock = dispatch.must_emit_stock_operator()
    compiling = is_dynamo_compiling()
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
