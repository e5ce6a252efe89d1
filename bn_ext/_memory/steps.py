"""The two kinds of recipe: a norm's apply pass, and one of torch's elementwise functions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bn_ext import _kernels
from bn_ext._memory.saved import Geometry
from bn_ext._memory.value import Ingredient, Recipe
from bn_ext._spec import activations
from bn_ext._spec.call import Call, is_padded, without_buffers

# Cheap, deterministic, and left alone by autocast.
ACTIVATIONS = {
    getattr(Tensor, function) if isinstance(function, str) else function
    for activation in activations.ACTIVATIONS.values()
    for function in activation.functions
} | {
    *(F.hardtanh, F.hardtanh_, F.hardsigmoid, F.selu, F.celu),
    *(
        getattr(owner, name)
        for owner in (torch, Tensor)
        for name in ("tanh", "tanh_", "sigmoid", "sigmoid_")
    ),
}
SUMS = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__}
# As in a squeeze-and-excitation block.
PRODUCTS = {torch.mul, Tensor.mul, Tensor.__mul__}


def count_operands(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """How many leading arguments are the tensors of an elementwise step, or 0 if it is none."""
    count = 1 if function in ACTIVATIONS else 2 if function in SUMS or function in PRODUCTS else 0
    if not count:
        return 0
    tensors = [isinstance(each, Tensor) for each in (*args, *kwargs.values())]
    return count if sum(tensors[: len(args)][:count]) == count == sum(tensors) else 0


def overwrites_first(function: Any, kwargs: dict[str, Any]) -> bool:
    """Whether an elementwise step works in place."""
    name = function.__name__
    has_suffix = name.endswith("_") and not name.endswith("__")
    return has_suffix or name == "__iadd__" or bool(kwargs.get("inplace"))


@dataclasses.dataclass(frozen=True)
class Normalize:
    ingredients: tuple[Ingredient, ...]  # the input, and the residual if there is one
    weight: Tensor | None
    bias: Tensor | None
    call: Call
    statistics: Tensor

    @classmethod
    def of(
        cls,
        ingredients: tuple[Ingredient, ...],
        weight: Any,
        bias: Any,
        call: Call,
        statistics: Tensor,
    ) -> "Normalize":
        """It copies the small tensors, which may change, and which FSDP frees during backward."""
        if call.activation is not None or not call.training:
            weight = bias = None  # `statistics` has their values
        weight, bias, mask, lengths = (
            None if each is None else each.detach().clone()
            for each in (weight, bias, call.mask, call.lengths)
        )
        call = without_buffers(call)._replace(mask=mask, lengths=lengths)
        return cls(ingredients, weight, bias, call, statistics)

    def __call__(self) -> Tensor:
        input, residual, *_ = *(each.saved.get() for each in self.ingredients), None
        return _kernels.module.reapply(
            input, self.weight, self.bias, residual, self.call, self.statistics
        )


@dataclasses.dataclass(frozen=True)
class Elementwise:
    ingredients: tuple[Ingredient, ...]
    function: Callable[..., Tensor]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __call__(self) -> Tensor:
        first, *others = (each.saved.get() for each in self.ingredients)
        first = first.clone() if overwrites_first(self.function, self.kwargs) else first
        return self.function(first, *others, *self.args, **self.kwargs)


def recipe_of(
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    ingredients: tuple[Ingredient, ...],
) -> Recipe:
    """An elementwise step's recipe. That is the norm's own pass if it gives the same bits."""
    for index, (value, _) in enumerate(ingredients):
        norm, own = value.recipe, args[index]
        if not isinstance(norm, Normalize) or Geometry.of(own) != value.geometry:
            continue
        if norm.call.activation is not None or norm.call.dropout:
            continue
        if function in ACTIVATIONS:
            is_method = hasattr(function, "__objclass__")
            fused = activations.of_function(
                function.__name__ if is_method else function, args, kwargs
            )
            if fused is not None and fused[0] in ("relu", "relu6"):
                return dataclasses.replace(norm, call=norm.call._replace(activation=fused[0]))
        elif function in SUMS and len(args) == 2 and not kwargs and len(norm.ingredients) == 1:
            other = args[1 - index]
            is_alike = other.shape == own.shape and other.type() == own.type()
            # In half precision torch rounded twice, and the kernels would not.
            if is_alike and own.dtype.itemsize >= 4 and not is_padded(norm.call):
                both = *norm.ingredients, ingredients[1 - index]
                return dataclasses.replace(norm, ingredients=both)
    return Elementwise(ingredients, function, args[len(ingredients) :], kwargs)
