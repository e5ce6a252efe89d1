"""The activations that the kernels fuse. csrc/core/activations.h holds their kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Activation(NamedTuple):
    """How a model may spell an activation."""

    module: type[nn.Module] | None
    # A string is a method of the tensor.
    functions: tuple[Callable[..., Tensor] | str, ...]
    # The arguments after the input, with their defaults. The kernels have only those values,
    # except that they take any `negative_slope`.
    arguments: tuple[tuple[str, Any], ...] = ()


# In the order of the native module's list, which the import checks.
ACTIVATIONS = {
    "relu": Activation(nn.ReLU, (F.relu, torch.relu, torch.relu_, "relu", "relu_")),
    "relu6": Activation(nn.ReLU6, (F.relu6,), (("min_val", 0), ("max_val", 6))),
    "leaky_relu": Activation(
        nn.LeakyReLU, (F.leaky_relu, F.leaky_relu_), (("negative_slope", 0.01),)
    ),
    "silu": Activation(nn.SiLU, (F.silu,)),
    "gelu": Activation(nn.GELU, (F.gelu,), (("approximate", "none"),)),
    "hardswish": Activation(nn.Hardswish, (F.hardswish,)),
    "elu": Activation(nn.ELU, (F.elu, F.elu_), (("alpha", 1.0),)),
    "mish": Activation(nn.Mish, (F.mish,)),
    # A ReLU on the norm's input.
    "relu_first": Activation(None, ()),
}

# An activation's name and negative slope, as a call takes them.
type Fused = tuple[str, float]

_NAME_OF_MODULE = {each.module: name for name, each in ACTIVATIONS.items()}
_NAME_OF_FUNCTION = {
    function: name for name, each in ACTIVATIONS.items() for function in each.functions
}


def activate(y: Tensor, name: str | None, negative_slope: float) -> Tensor:
    """What follows the normalization, in PyTorch's operators."""
    if name is None or name == "relu_first":
        return y
    if name not in ACTIVATIONS:
        raise ValueError(f"there is no formula for the activation {name}")
    return F.leaky_relu(y, negative_slope) if name == "leaky_relu" else getattr(F, name)(y)


def of_module(module: nn.Module) -> Fused | None:
    """The activation that a module computes, if the kernels have it and it is no subclass."""
    name = _NAME_OF_MODULE.get(type(module))
    return None if name is None else _with_arguments(name, vars(module))


def of_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Fused | None:
    """The activation that a call computes of its first argument, if the kernels have it."""
    # nn.ReLU6 calls hardtanh.
    is_hardtanh = function is F.hardtanh or function is F.hardtanh_
    name = "relu6" if is_hardtanh else _NAME_OF_FUNCTION.get(function)
    if name is None or "out" in kwargs:
        return None
    given = {"min_val": -1, "max_val": 1} if is_hardtanh else {}
    if function is not F.relu6:
        given.update(zip(dict(ACTIVATIONS[name].arguments), args[1:], strict=False))
    return _with_arguments(name, given | kwargs)


def _with_arguments(name: str, given: dict[str, Any]) -> Fused | None:
    negative_slope = 0.01
    for argument, default in ACTIVATIONS[name].arguments:
        value = given.get(argument, default)
        if not isinstance(value, int | float | str):
            return None
        if argument == "negative_slope":
            negative_slope = float(value)
        elif value != default:
            return None
    return name, negative_slope
