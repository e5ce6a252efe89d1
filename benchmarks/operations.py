"""The three operations that are timed, their memory limit, and the check that comes first."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import bn_ext

from .settings import Settings
from .timing import Work

OPERATIONS = ("forward", "step", "evaluation")


def stock_and_ours(shape: Sequence[int], settings: Settings) -> tuple[nn.Module, nn.Module]:
    kind = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(len(shape), nn.BatchNorm1d)
    stock = kind(shape[1], **settings.parameter_options)
    return stock, bn_ext.convert(copy.deepcopy(stock))


def step(
    function: Callable[..., Tensor], layer: nn.Module, inputs: Sequence[Tensor], gradient: Tensor
) -> Callable[[], Any]:
    leaves = [*inputs, *layer.parameters()]
    return lambda: torch.autograd.grad(function(*inputs), leaves, gradient)


def work_of(operation: str, layer: Any, input: Tensor, gradient: Tensor) -> Work:
    layer.train(operation != "evaluation")
    return step(layer, layer, [input], gradient) if operation == "step" else lambda: layer(input)


def limit_of(operation: str, input: Tensor) -> Work:
    """Only moves the bytes, into memory that is already there."""
    first, second, result, other = torch.ones(4, -(-input.nbytes // 4), device=input.device)
    # A GPU can keep the input on chip between the passes.
    reduces = input.is_cpu and operation != "evaluation"

    def work() -> None:
        if reduces:
            first.sum()
        result.copy_(first)
        if operation == "step":
            if reduces:
                first.sum()
                second.sum()
            torch.add(first, second, out=other)

    return work


def check(ours: Callable[[], Any], exact: Callable[[], Any], dtype: torch.dtype) -> None:
    """Raises unless the kernels ran, and gave nearly the expected tensors."""
    with bn_ext.explain() as explanation:
        found = ours()
    if explanation.fallbacks or not explanation.kernel_calls:
        raise RuntimeError(f"the kernels did not run: {explanation.fallbacks}")
    for actual, expected in zip(found, exact(), strict=True):
        error = (actual - expected).norm(dtype=torch.float64) / expected.norm(dtype=torch.float64)
        if not error < max(1e-3, 8 * torch.finfo(dtype).eps):
            raise RuntimeError(f"the result is wrong, by {error:.1e} of its norm")


def check_layer(ours: nn.Module, stock: nn.Module, input: Tensor, gradient: Tensor) -> None:
    def results(layer: nn.Module, x: Tensor) -> list[Tensor]:
        output = layer.train()(x.requires_grad_())
        return [output.detach(), *torch.autograd.grad(output, x, gradient.to(x.dtype))]

    exact = copy.deepcopy(stock).double()
    check(
        lambda: results(ours, input), lambda: results(exact, input.detach().double()), input.dtype
    )
