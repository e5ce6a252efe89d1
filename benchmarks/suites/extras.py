"""A training step with each extra, against the way that users write it with stock."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import bn_ext
from benchmarks.harness.operations import check, step, stock_and_ours
from benchmarks.harness.settings import WORKLOADS, Row, Settings, Workload
from benchmarks.harness.timing import compete

_CONFORMER_SHAPES = [(16, 256, 418), (32, 144, 250), (8, 512, 700)]


def _gathered(stock: nn.Module, x: Tensor, mask: Tensor) -> Tensor:
    rows = x.transpose(1, 2)
    output = torch.zeros_like(rows)
    output[mask] = stock(rows[mask])
    return output.transpose(1, 2)


def _chunked(stock: nn.Module, x: Tensor, size: int) -> Tensor:
    return torch.cat([stock(piece) for piece in x.chunk(-(-len(x) // size))])


def _transposed(stock: nn.Module, x: Tensor) -> Tensor:
    return stock(x.transpose(1, 2)).transpose(1, 2)


def _activated(stock: nn.Module, x: Tensor, residual: Tensor | None = None, *, name: str) -> Tensor:
    return getattr(F, name)(stock(x) if residual is None else stock(x) + residual)


def _renormalized(stock: Any, x: Tensor, r_max: float, d_max: float) -> Tensor:
    dims, shape = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
    var, mean = torch.var_mean(x.to(stock.weight.dtype), dims, correction=0)
    std = (var + stock.eps).sqrt()
    with torch.no_grad():
        running_std = (stock.running_var + stock.eps).sqrt()
        r = (std / running_std).clamp(1 / r_max, r_max)
        d = ((mean - stock.running_mean) / running_std).clamp(-d_max, d_max)
        count = x.numel() / x.shape[1]
        stock.running_mean.lerp_(mean, stock.momentum)
        stock.running_var.lerp_(var * count / (count - 1), stock.momentum)
    scale, shift = stock.weight * r / std, stock.weight * d + stock.bias
    return ((x - mean.view(shape)) * scale.view(shape) + shift.view(shape)).to(x.dtype)


def _saved_bytes(function: Callable[[], Tensor]) -> int:
    """What the graph keeps for backward, counting each storage once."""
    sizes = {}

    def pack(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function()
    return sum(sizes.values())


def _compare(
    name: str,
    workload: Workload,
    by_hand: Callable[..., Tensor],
    settings: Settings,
    mask: Tensor | None = None,
    operands: int = 1,
    **options: Any,
) -> Row:
    shape = workload.shape
    channels = shape[options.get("channel_dim", 1)]
    stock, plain = stock_and_ours((shape[0], channels, *shape[2:]), settings)
    ours = bn_ext.convert(copy.deepcopy(stock), **options)
    inputs = [settings.random(shape, workload.layout).requires_grad_() for _ in range(operands)]
    gradient = settings.random(shape)

    def fused(x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ours(x, mask=mask, residual=residual)

    work = {
        "by hand": step(functools.partial(by_hand, stock), stock, inputs, gradient),
        "ours": step(fused, ours, inputs, gradient),
    }
    exact, wide = (
        copy.deepcopy(stock).double(),
        [each.detach().double().requires_grad_() for each in inputs],
    )
    check(
        work["ours"],
        step(functools.partial(by_hand, exact), exact, wide, gradient.double()),
        settings.dtype,
    )
    if channels == shape[1]:
        work["plain"] = step(plain, plain, inputs[:1], gradient)
    timings = compete(work, settings.device, settings.seconds)
    return {
        "name": name,
        "shape": str(workload),
        "step µs": timings.microseconds("ours"),
        "step x": timings.ratio("by hand", "ours"),
        "/ our plain step": timings.ratio("ours", "plain") if "plain" in work else "",
        "inputs saved, by hand": _saved_bytes(lambda: by_hand(stock, *inputs)) / inputs[0].nbytes,
        "inputs saved, ours": _saved_bytes(lambda: fused(*inputs)) / inputs[0].nbytes,
    }


def _padding(shape: tuple[int, ...], settings: Settings) -> Tensor:
    lengths = torch.linspace(shape[2] / 4, shape[2], shape[0], device=settings.device)
    return torch.arange(shape[2], device=settings.device) < lengths[:, None]


def _integer_mask(shape: tuple[int, ...], settings: Settings) -> Row:
    mask = _padding(shape, settings)
    by_hand = functools.partial(_gathered, mask=mask)
    return _compare("integer mask", Workload("", shape), by_hand, settings, mask[:, None].long())


def _jagged(shape: tuple[int, ...], settings: Settings) -> Row:
    """Against stock on the values, wrapped up again by hand."""
    offsets = F.pad(_padding(shape, settings).sum(1).cumsum(0), (1, 0))
    rows = settings.random((int(offsets[-1]), shape[1])).requires_grad_()
    stock, ours = stock_and_ours(rows.shape, settings)
    ours.channel_dim, gradient = -1, torch.randn_like(rows)  # type: ignore[assignment]
    wrap = functools.partial(torch.nested.nested_tensor_from_jagged, offsets=offsets)
    work = {
        "by hand": step(lambda x: wrap(stock(wrap(x).values())).values(), stock, [rows], gradient),
        "ours": step(lambda x: ours(wrap(x)).values(), ours, [rows], gradient),
    }
    check(work["ours"], work["by hand"], settings.dtype)
    timings = compete(work, settings.device, settings.seconds)
    return {
        "name": "jagged",
        "shape": str(Workload("", shape)),
        "step µs": timings.microseconds("ours"),
        "step x": timings.ratio("by hand", "ours"),
    }


def run(settings: Settings) -> Iterator[Row]:
    jobs = []

    def add(name: str, workload: Workload, by_hand: Callable[..., Tensor], **options: Any) -> None:
        jobs.append(functools.partial(_compare, name, workload, by_hand, settings, **options))

    for samples, channels, length in _CONFORMER_SHAPES:
        mask = _padding((samples, channels, length), settings)
        by_hand = functools.partial(_gathered, mask=mask)
        add("mask", Workload("", (samples, channels, length)), by_hand, mask=mask)
    for samples, channels, length in _CONFORMER_SHAPES:
        add(
            "channel_dim=-1", Workload("", (samples, length, channels)), _transposed, channel_dim=-1
        )
    chunked = functools.partial(_chunked, size=256)
    add("ghost batches of 256", Workload("", (16384, 128)), chunked, ghost_batch_size=256)
    renormalized = functools.partial(_renormalized, r_max=3, d_max=5)
    for shape in ((32, 256), (256, 2048), (4096, 400), (16, 256, 418)):
        add("renorm", Workload("", shape), renormalized, renorm=(3, 5))
    for activation in ("relu", "silu"):
        for operands, name in ((1, activation), (2, f"{activation}, residual")):
            for workload in settings.workloads or WORKLOADS:
                if workload.size_class != "small":
                    by_hand = functools.partial(_activated, name=activation)
                    add(name, workload, by_hand, operands=operands, activation=activation)
    for shape in _CONFORMER_SHAPES:
        jobs += [functools.partial(each, shape, settings) for each in (_integer_mask, _jagged)]
    for job in tqdm(jobs, leave=False):
        yield job()
