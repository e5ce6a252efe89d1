"""Batch norm as a function, and as an autograd function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from bn_ext._dispatch.entry import normalize
from bn_ext._dispatch.route import route
from bn_ext._ops.autograd import BatchNormKernels
from bn_ext._spec.call import OPTIONS, Call, as_field, check_options, new_call, takes_options
from bn_ext._torch import compiler


@takes_options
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
    **options: Any,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, with the extras of `bn_ext.BatchNorm1d` by keyword.

    Args:
        input: of shape (N, C, *), or (N, *, C) with `channel_dim=-1`.
        running_mean, running_var: of shape (C,). Training updates them, and may go without.
        weight, bias: of shape (C,), or None.
        training: whether to normalize with the batch's statistics, and to apply `dropout`.
        momentum: the weight of this batch in the update. None averages all batches.
        eps: added to the variance.
        num_batches_tracked: an int64 scalar that training adds to. `momentum=None` needs it.
        mask, lengths, residual: as in `bn_ext.BatchNorm1d.forward`.

    Returns:
        `activation((input - mean) / sqrt(variance + eps) * weight + bias + residual)`, with the
        input's shape and dtype.

    Example:
        >>> x = torch.randn(32, 8)
        >>> bn_ext.batch_norm(x, None, None, training=True, activation="relu").min()
        tensor(0.)
    """
    if isinstance(input, torch.fx.Proxy):
        arguments = dict(locals())
        arguments.update(arguments.pop("options"))
        return input.tracer.create_proxy("call_function", batch_norm, (), arguments)  # type: ignore[return-value]
    if options:
        check_options(options)
        options = {name: as_field(name, value) for name, value in options.items()}
        if not training:
            options["dropout"] = 0.0
        training = training and not options.get("frozen")
    if is_grad_enabled() and (
        getattr(running_mean, "requires_grad", False)
        or getattr(running_var, "requires_grad", False)
    ):
        raise RuntimeError(
            "batch norm is not differentiable with respect to its running statistics"
        )
    if training and momentum is None and num_batches_tracked is None and running_mean is not None:
        raise TypeError("momentum=None needs num_batches_tracked")
    call = new_call(
        (OPTIONS | options).values(),
        running_mean=running_mean,
        running_var=running_var,
        num_batches_tracked=num_batches_tracked,
        mask=mask,
        lengths=lengths,  # type: ignore[arg-type]
        training=training,
        update=training,
        momentum=momentum,
        eps=eps,
    )
    return normalize(input, weight, bias, residual, call)


class BatchNormFunction(BatchNormKernels):
    """Batch norm on the native kernels, forward and backward.

    Unlike `bn_ext.batch_norm` it has no second route: a call that the kernels cannot take raises
    `ValueError`.

    Example:
        >>> x = torch.randn(32, 8, requires_grad=True)
        >>> bn_ext.BatchNormFunction.apply(x, None, None, training=True).shape
        torch.Size([32, 8])
    """

    @classmethod
    @compiler.outside_compiled_graphs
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
        return route(input, weight, bias, None, call, None, may_fall_back=False)
