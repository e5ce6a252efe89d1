"""The arguments of one call that get no gradient. The layers' options are declared here.

The signatures of the layers and functions, the layers' attributes, their pickles and the operators'
schemas all follow from `Call`. csrc/binding/call.h lists the same fields, which the import checks.
"""

import inspect
import numbers
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bn_ext._spec.activations import ACTIVATIONS


class Call(NamedTuple):
    # The options. `bn_ext.BatchNorm1d` describes them.
    activation: str | None = None
    negative_slope: float = 0.01
    channel_dim: int = 1
    ghost_batch_size: int | None = None
    allow_single_element: bool = False
    frozen: bool = False
    # (r_max, d_max), as a float64 tensor on the CPU, so that new limits need no new compiled graph.
    renorm: Tensor | None = None
    dropout: float = 0.0  # in a call, 0 unless the layer is in training mode

    # The rest of the layer's state, and the padding.
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    num_batches_tracked: Tensor | None = None
    # Float64 of shape (1, 3, channels): a count, a mean and a sum of squared deviations. If it is
    # given, an update adds the batch to it, and leaves the three buffers alone.
    pool: Tensor | None = None
    dropout_key: Tensor | None = None  # two int64 words, drawn for each call that the kernels take
    mask: Tensor | None = None
    lengths: Tensor | None = None
    training: bool = False  # normalize with the batch's statistics
    update: bool = False  # and write them into the buffers
    momentum: float | None = 0.1
    eps: float = 1e-5


# Each option's default.
OPTIONS: dict[str, Any] = {
    name: Call._field_defaults[name] for name in Call._fields[: Call._fields.index("running_mean")]
}
# The fields that an update may write.
BUFFERS = ("running_mean", "running_var", "num_batches_tracked", "pool")
_AFTER_OPTIONS = {name: Call._field_defaults[name] for name in Call._fields[len(OPTIONS) :]}


def new_call(options: Iterable[Any], **fields: Any) -> Call:
    """`Call(*options, **fields)` for code that Dynamo traces.

    torch.compiler.precompile cannot store a guard on a named tuple's constructor.
    """
    return tuple.__new__(Call, (*options, *(_AFTER_OPTIONS | fields).values()))


def check_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in OPTIONS:
            raise TypeError(f"got an unexpected keyword argument '{name}'")
        if name == "activation" and value is not None and value not in tuple(ACTIVATIONS):
            raise ValueError(f"activation must be None or in {tuple(ACTIVATIONS)}, not {value!r}")
        if name == "channel_dim" and value not in (1, -1):
            raise ValueError(f"channel_dim must be 1 or -1, not {value!r}")
        is_size = name == "ghost_batch_size" and value is not None
        if is_size and (not isinstance(value, numbers.Integral) or value < 2):
            raise ValueError(f"ghost_batch_size must be an integer from 2, not {value!r}")
        if name == "dropout" and not 0 <= value <= 1:
            raise ValueError(f"dropout probability has to be between 0 and 1, but got {value}")
        if name == "renorm" and value is not None and not _are_limits(value):
            raise ValueError(f"renorm must be (r_max from 1, d_max from 0), not {value!r}")


def _are_limits(value: Any) -> bool:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    return (
        is_pair
        and all(isinstance(each, float | numbers.Real) for each in value)
        and value[0] >= 1
        and value[1] >= 0
    )


def as_field(name: str, value: Any) -> Any:
    """An option as `Call` holds it. The operators' schemas want exact types."""
    if name != "renorm" or value is None:
        return value if OPTIONS[name] is None else type(OPTIONS[name])(value)
    if not torch.compiler.is_dynamo_compiling():
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    # Dynamo keeps a float variable through a product, but not through torch.tensor.
    return torch.stack([torch.ones((), dtype=torch.float64, device="cpu") * each for each in value])


def as_option(field: Any) -> Any:
    """A field of `Call` as a user would give it."""
    return tuple(field.tolist()) if isinstance(field, Tensor) else field


def takes_options[Function: Callable[..., Any]](function: Function) -> Function:
    """Shows each option in the signature, in place of `**options`."""
    signature = inspect.signature(function)
    own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
    options = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=default,
            annotation=tuple[float, float] | None
            if name == "renorm"
            else Call.__annotations__[name],
        )
        for name, default in OPTIONS.items()
    ]
    function.__signature__ = signature.replace(parameters=own + options)  # type: ignore[attr-defined]
    return function


def ghost_batch_count(samples: int, call: Call) -> int:
    """The number of pieces that have statistics of their own."""
    size = call.ghost_batch_size
    if size is None or not call.training:
        return 1
    # No branch on `samples`, which would tie a compiled graph to one batch size.
    return max((samples + size - 1) // size, 1)


def without_buffers(call: Call) -> Call:
    return call._replace(running_mean=None, running_var=None, num_batches_tracked=None, pool=None)


def has_buffers_to_update(call: Call) -> bool:
    return call.training and not (call.running_mean is None and call.num_batches_tracked is None)


def is_padded(call: Call) -> bool:
    return call.mask is not None or call.lengths is not None


def has_stock_statistics(call: Call) -> bool:
    """Whether stock's operator would find the same statistics, and do the same with them."""
    return not call.training or not (
        is_padded(call)
        or call.ghost_batch_size is not None
        or call.allow_single_element
        or call.renorm is not None
        or call.pool is not None
    )


def is_plain(residual: Tensor | None, call: Call) -> bool:
    """Whether stock's operator does the whole call by itself."""
    has_extras = residual is not None or call.activation is not None or call.dropout
    is_as_stock = call.channel_dim == 1 and has_stock_statistics(call)
    return is_as_stock and not (has_extras or is_padded(call))


def dropout_alone(input: Tensor, probability: float) -> Call:
    """The call that only applies dropout to `input`: a norm with mean 0 and variance 1."""
    mean = input.new_zeros(input.shape[1])
    return Call(dropout=probability, running_mean=mean, running_var=mean + 1, eps=0.0)
