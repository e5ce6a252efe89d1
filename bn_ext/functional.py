"""The function, and the route that every call takes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from . import kernels, native
from .autograd import differentiate
from .call import Call, writes_buffers
from .checks import check_extras
from .dispatch import can_record, obstacle, outside_compiled_graphs
from .explanation import note_fallback
from .fallback import run_on_operators
from .operators import evaluate, train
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
        return _record(input, weight, bias, residual, call, group)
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
    output = run_on_operators(input, weight, bias, residual, call, group, compiling=False)
    note_fallback(reason)
    return output


def _record(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    group: Any,
) -> Tensor:
    """Dynamo checks again on each call whatever it saw here, so most is left to the operator."""
    if group is not None:
        return _run_eagerly(input, weight, bias, residual, call, group)
    if not can_record(input, weight, bias, residual, *call[:5]):
        return run_on_operators(input, weight, bias, residual, call, compiling=True)
    check_extras(input, residual, call)
    # Not at the top, since importing Inductor takes seconds.
    from . import inductor  # noqa: F401

    return (train if writes_buffers(call) else evaluate)(input, weight, bias, residual, *call)


_run_eagerly = outside_compiled_graphs(run)
