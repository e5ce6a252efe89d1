"""The two kinds of recipe: a norm's apply pass, and one of torch's elementwise functions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bn_ext import _kernels
from bn_ext._memory.kept import Source
from bn_ext._spec import activations
from bn_ext._spec.call import Call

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


@dataclasses.dataclass(frozen=True)
class Normalize:
    """The small tensors are copies. FSDP frees a weight while other layers run their backward."""

    input: Source
    weight: Tensor | None
    bias: Tensor | None
    residual: Source | None
    call: Call
    statistics: Tensor

    @property
    def depth(self) -> int:
        return 1 + max(self.input.depth, self.residual.depth if self.residual else 0)

    def __call__(self) -> Tensor:
        input, residual = self.input.get(), self.residual.get() if self.residual else None
        return _kernels.module.reapply(
            input, self.weight, self.bias, residual, self.call, self.statistics
        )

    def then_activated(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> "Normalize | None":
        """Both as one pass, if the kernels give the bits that torch gave."""
        is_method = getattr(function, "__objclass__", None) is not None
        fused = activations.of_function(function.__name__ if is_method else function, args, kwargs)
        if (
            self.call.activation is not None
            or self.call.dropout
            or fused is None
            or fused[0] not in ("relu", "relu6")
        ):
            return None
        return dataclasses.replace(self, call=self.call._replace(activation=fused[0]))

    def then_added(self, other: Source, dtype: torch.dtype) -> "Normalize | None":
        """The same for a sum. In half precision torch rounded twice, and the kernels would not."""
        extras = self.residual, self.call.activation, self.call.mask, self.call.lengths
        if dtype.itemsize < 4 or self.call.dropout or any(each is not None for each in extras):
            return None
        return dataclasses.replace(self, residual=other)


@dataclasses.dataclass(frozen=True)
class Elementwise:
    function: Callable[..., Tensor]
    operands: tuple[Source, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_in_place: bool

    @property
    def depth(self) -> int:
        return 1 + max(each.depth for each in self.operands)

    def __call__(self) -> Tensor:
        first, *others = (each.get() for each in self.operands)
        first = first.clone() if self.is_in_place else first
        return self.function(first, *others, *self.args, **self.kwargs)
