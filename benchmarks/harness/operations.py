"""The three operations that are timed, their memory limit, and the check that comes first."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bn_ext
from benchmarks.harness.settings import Settings, Workload
from benchmarks.harness.timing import Work

OPERATIONS = ("forward", "step", "evaluation")
# The float64 check takes a large input a few channels at a time, or it would not fit in memory.
_CHECKED_ELEMENTS = 50_000_000
# An input so small that this many copies fit in L2 is bound by its launches anyway.
_MOST_COPIES = 64


def stock_and_ours(shape: Sequence[int], settings: Settings) -> tuple[nn.Module, nn.Module]:
    kind = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(len(shape), nn.BatchNorm1d)
    stock = kind(shape[1], **settings.parameter_options)
    return stock, bn_ext.convert(copy.deepcopy(stock))


def operands_of(
    workload: Workload, settings: Settings, gradient_layout: str | None = None
) -> tuple[Tensor, Tensor]:
    """An input, and a gradient that by default is laid out like the output."""
    input = settings.random(workload.shape, workload.layout).requires_grad_()
    like_output = workload.layout if input.dim() > 3 else "contiguous"
    return input, settings.random(workload.shape, gradient_layout or like_output)


def copies_of(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """On a GPU, enough copies that the first has left L2 when its turn comes again."""
    count = 1
    if tensors[0].is_cuda:
        l2_bytes = torch.cuda.get_device_properties(tensors[0].device).L2_cache_size
        count = min(-(-2 * l2_bytes // tensors[0].nbytes), _MOST_COPIES)

    def copied(tensor: Tensor) -> Tensor:
        twin = tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())
        return twin.requires_grad_(tensor.requires_grad)

    return [tensors, *(tuple(map(copied, tensors)) for _ in range(count - 1))]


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
    # A GPU is held to the bandwidth of a copy.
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


@contextlib.contextmanager
def on_kernels() -> Iterator[None]:
    """Raises unless the kernels took every call of ours in the block, and there was one."""
    with bn_ext.explain() as explanation:
        yield
    if explanation.fallbacks or not explanation.kernel_calls:
        raise RuntimeError(f"the kernels did not run: {explanation.fallbacks}")


def check_results(found: Iterable[Tensor], exact: Iterable[Tensor], dtype: torch.dtype) -> None:
    """Raises unless the tensors are nearly the same."""
    for actual, expected in zip(found, exact, strict=True):
        error = (actual - expected).norm(dtype=torch.float64) / expected.norm(dtype=torch.float64)
        if not error < max(1e-3, 8 * torch.finfo(dtype).eps):
            raise RuntimeError(f"the result is wrong, by {error:.1e} of its norm")


def check(ours: Callable[[], Any], exact: Callable[[], Any], dtype: torch.dtype) -> None:
    """Raises unless the kernels ran, and gave nearly the expected tensors."""
    with on_kernels():
        found = ours()
    check_results(found, exact(), dtype)


def check_layer(ours: nn.Module, stock: nn.Module, input: Tensor, gradient: Tensor) -> None:
    pieces = 1 + input.numel() // _CHECKED_ELEMENTS

    def split(*tensors: Tensor, dim: int = 1) -> Iterator[tuple[Tensor, ...]]:
        return zip(*(each.detach().chunk(pieces, dim) for each in tensors), strict=True)

    def found() -> Iterator[Tensor]:
        output = ours.train()(input.requires_grad_())
        return chain(*split(output, *torch.autograd.grad(output, input, gradient)))

    def exact() -> Iterator[Tensor]:
        for piece in zip(split(input, gradient), split(*stock.parameters(), dim=0), strict=True):
            x, grad_output, weight, bias = (each.double() for each in chain(*piece))
            output = F.batch_norm(x.requires_grad_(), None, None, weight, bias, training=True)
            yield output.detach()
            yield from torch.autograd.grad(output, x, grad_output)

    check(found, exact, input.dtype)
