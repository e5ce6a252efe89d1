"""Takes a call as users make it, and hands `route` the dense, plain tensors inside it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from bn_ext._dispatch import arguments, jagged, subclasses
from bn_ext._dispatch.route import route
from bn_ext._graph.record import can_synchronize
from bn_ext._kernels.obstacles import PLAIN_TYPES, obstacle
from bn_ext._memory import block
from bn_ext._spec.call import Call, dropout_alone
from bn_ext._spec.checks import DTYPES
from bn_ext._spec.layout import keeps_channels_last
from bn_ext._torch import compiler


def normalize(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    group: Any = None,
) -> Tensor:
    """The call's output. `group` is the process group that synchronizes the statistics, if any."""
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor, not {type(input).__name__}")
    if input.is_nested and input.layout == torch.jagged:
        return jagged.run_on_values(_normalize_dense, input, weight, bias, residual, call, group)
    return _normalize_dense(input, weight, bias, residual, call, group)


def _normalize_dense(
    input: Tensor, weight: Any, bias: Any, residual: Any, call: Call, group: Any
) -> Tensor:
    if call.mask is not None and isinstance(call.mask, Tensor):
        call = call._replace(mask=arguments.as_mask(call.mask, input, call.channel_dim))
    if call.lengths is not None:
        call = call._replace(lengths=arguments.as_lengths(call.lengths, input))
    if residual is not None:
        residual = arguments.as_residual(residual, input)
    given = input, weight, bias, residual, call, group
    if not is_dynamo_compiling():
        return _normalize_eagerly(*given)
    if group is None or can_synchronize(type(input), input.device, group.group_name):
        return route(*given)
    return _normalize_outside_graphs(*given)


def _normalize_eagerly(input: Tensor, *rest: Any) -> Tensor:
    if type(input) not in PLAIN_TYPES and subclasses.can_unwrap(input, *rest):
        return subclasses.run_unwrapped(_route_and_follow, input, *rest)
    return _route_and_follow(input, *rest)


_normalize_outside_graphs = compiler.outside_compiled_graphs(_normalize_eagerly)


def _route_and_follow(*given: Any) -> Tensor:
    """Routes the call. Inside `save_memory`, its output also gets a recipe."""
    if (recorder := block.current_recorder()) is not None:
        return recorder.run_norm(route, *given)
    return route(*given)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`F.dropout` with the mask that a fused dropout would draw in its place.

    Whether a dropout can be fused may differ between the two passes of a checkpoint.
    """
    if not (training and 0 < p <= 1 and _is_like_an_output(input)):
        return F.dropout(input, p, training, inplace)
    output = _route_and_follow(input, None, None, None, dropout_alone(input, float(p)), None)
    return input.copy_(output) if inplace else output


def _is_like_an_output(input: Tensor) -> bool:
    """Whether the kernels could have made this tensor, in this layout."""
    return (
        obstacle(input) is None
        and input.dtype in DTYPES
        and input.dim() >= 2
        and input.shape[1] > 0
        and (input.is_contiguous() or keeps_channels_last(input, 1))
    )
