"""Records the commonest call, of a layer without options, with as few guards as stock's layer has.

Dynamo checks each function, attribute and base class that it met, on every call of the graph. So
this reads the layer's dictionaries directly, and calls almost nothing.
"""

from typing import Any

from torch import Tensor
from torch.nn.functional import batch_norm

from bn_ext._graph import operators, update_flags
from bn_ext._graph.record import can_record, name_of
from bn_ext._spec.call import BUFFERS, OPTIONS
from bn_ext._torch.compiler import constant_while_compiling
from bn_ext._torch.modules import has_stock_getattr, parameters_and_buffers


def record_plain(layer: Any, input: Tensor) -> Tensor | None:
    """The output, or None if the call has to go the general way."""
    if not _is_simple(layer.__class__, input.__class__) or layer._has_options:
        return None
    parameters, buffers = parameters_and_buffers(layer)
    # Pruning moves a parameter out of its dictionary.
    if "weight" not in parameters or "bias" not in parameters:
        return None
    weight, bias, eps = parameters["weight"], parameters["bias"], layer._traced_eps
    mean, var = buffers.get("running_mean"), buffers.get("running_var")
    if mean is None or var is None:
        return None
    layer._check_input_dim(input)
    if not layer.training:
        is_as_stock = input.dtype == mean.dtype and (input.dim() > 3 or input.is_contiguous())
        return (
            batch_norm(input, mean, var, weight, bias, False, 0.0, eps)
            if is_as_stock and eps
            else None
        )
    if "num_batches_tracked" not in buffers or not layer.track_running_stats:
        return None
    state = mean, var, buffers["num_batches_tracked"], layer._pooled_moments
    flag = getattr(update_flags, name_of(input.device), None)
    # No dropout key and no padding. It trains and updates, in a single process.
    rest = None, None, None, True, True, layer.momentum, eps, None, 1, flag
    return operators.train(input, weight, bias, None, *_no_options(), *state, *rest)


@constant_while_compiling
def _no_options() -> tuple[Any, ...]:
    """The defaults. Read from a global, their floats would be symbolic under `dynamic=True`."""
    return tuple(OPTIONS.values())


@constant_while_compiling
def _is_simple(layer_class: Any, input_class: type) -> bool:
    """Whether the layer's dictionaries hold what its attributes give, and it has no peers."""
    return (
        can_record(input_class)
        and not layer_class._may_synchronize
        and has_stock_getattr(layer_class)
        and layer_class.eps is layer_class._watched_eps
        and not any(hasattr(layer_class, name) for name in ("weight", "bias", *BUFFERS[:3]))
    )
