"""The arguments of one call that get no gradient. The layers' options are declared here.

The signatures of the layers and functions, the layers' attributes, their pickles and the operators'
schemas all follow from `Call`. csrc/binding/call.h lists the same fields, which the import checks.
"""

import inspect
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from bn_ext._spec.activations import ACTIVATIONS

Function = TypeVar("Function", bound=Callable[..., Any])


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
    dropout: float = 0.0

    # The rest of the layer's state, and the padding.
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    num_batches_tracked: Tensor | None = None
    pool: Tensor | None = None
    dropout_key: Tensor | None = None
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
BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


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
    """An option as `Call` holds it. The operators' schemas and TorchScript want exact types."""
    if name != "renorm" or value is None:
        return value if OPTIONS[name] is None else type(OPTIONS[name])(value)
    if not torch.compiler.is_dynamo_compiling():
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    # Dynamo keeps a float variable through a product, but not through torch.tensor.
    return torch.stack([torch.ones((), dtype=torch.float64, device="cpu") * each for each in value])


def as_option(field: Any) -> Any:
    return tuple(field.tolist()) if isinstance(field, Tensor) else field


def takes_options(function: Function) -> Function:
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
    return call._replace(running_mean=None, running_var=None, num_batches_tracked=None)


def has_buffers_to_update(call: Call) -> bool:
    return call.training and not (call.running_mean is None and call.num_batches_tracked is None)
