"""The normalization as stock's own operator."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bn_ext._spec import checks
from bn_ext._spec.call import Call, has_stock_statistics
from bn_ext._torch import modes


def can_express(call: Call) -> bool:
    # With momentum=None the operator needs the counter's value, which a tracer does not have.
    reads_counter = call.update and call.momentum is None and call.num_batches_tracked is not None
    return has_stock_statistics(call) and not (reads_counter and modes.is_recording_graph())


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, call: Call, is_repeat: bool = False
) -> Tensor:
    """`x` has its channels in dimension 1. A repeat runs the same operators, to no effect."""
    counter = call.num_batches_tracked if call.training and call.update else None
    step = 0 if is_repeat else 1
    # An exported graph must have stock's order. Otherwise a call that raises should not count.
    counts_first = counter is not None and modes.is_exporting()
    if counts_first:
        counter.add_(step)  # type: ignore[union-attr]
    y = _operator(x, *arguments_of(x, weight, bias, call, is_repeat))
    if counter is not None and not counts_first:
        modes.write_buffer(Tensor.add_, counter, step)
    return y


def arguments_of(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, call: Call, is_repeat: bool = False
) -> tuple[Any, ...]:
    """The arguments of `F.batch_norm` after `x`, before the batch has been counted."""
    mean, var, momentum = call.running_mean, call.running_var, call.momentum
    if call.training and not call.update:
        mean = var = None
    elif call.training and momentum is None and call.num_batches_tracked is not None:
        momentum = 1 / (float(call.num_batches_tracked) + 1)
    factor = 0.0 if momentum is None or is_repeat else momentum
    if x.dtype in checks.HALF_DTYPES:
        weight, bias = _beside(weight, mean), _beside(bias, mean)
    return mean, var, weight, bias, call.training, factor, call.eps


def _operator(x: Tensor, mean: Any, var: Any, weight: Any, bias: Any, *rest: Any) -> Tensor:
    training, momentum, eps = rest
    # Frozen norms may have an eps of 0, which the function of torch 2.11 refuses.
    if not training and eps == 0:
        return torch.batch_norm(x, weight, bias, mean, var, False, momentum, 0.0, False)
    return F.batch_norm(x, mean, var, weight, bias, *rest)


def _beside(parameter: Any, buffer: Any) -> Any:
    """The parameter in its buffer's dtype. The operator wants one, and a variance may overflow."""
    is_half = getattr(parameter, "dtype", None) in checks.HALF_DTYPES
    is_narrower = is_half and getattr(buffer, "dtype", None) == torch.float32
    return parameter.float() if is_narrower else parameter


def raise_its_error(input: Tensor, weight: Tensor | None, bias: Tensor | None, call: Call) -> None:
    """Lets stock object to odd arguments, on copies of the buffers. It accepts a few."""
    if call.training and call.renorm is not None and call.running_mean is None:
        raise ValueError("renorm needs running statistics")
    if input.dim() >= 2 and call.ghost_batch_size is not None:
        input = input[input.shape[0] - checks.last_ghost_batch_size(input, call) :]
    if input.dim() >= 2 and call.channel_dim == -1:
        input = input.movedim(-1, 1)
    mean, var = (
        each.clone() if isinstance(each, Tensor) else each
        for each in (call.running_mean, call.running_var)
    )
    copied = call._replace(running_mean=mean, running_var=var, update=True, momentum=0.1)
    _operator(input, *arguments_of(input, weight, bias, copied))
