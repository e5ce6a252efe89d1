"""SyncBatchNorm's step on 1, 2 and 4 gloo ranks of one thread each, on this machine."""

import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

import bn_ext
from benchmarks.harness.operations import check, step
from benchmarks.harness.settings import Row, Settings
from benchmarks.harness.timing import Timings, Work
from bn_ext import _collectives as collectives

_SHAPES = [(128, 128), (4096, 400), (16, 256, 418)]
_TURNS, _CALLS = 15, 10


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        total = local.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _AllReduce.apply(gradient)


class _ByHand(nn.BatchNorm1d):
    """The usual recipe, with one `all_reduce` each way. It needs equal batches on all ranks."""

    def forward(self, input: Tensor) -> Tensor:
        assert self.running_mean is not None and self.running_var is not None
        x, dims = input.to(self.weight.dtype), [0, *range(2, input.dim())]
        moments = _AllReduce.apply(torch.stack([x.mean(dims), (x * x).mean(dims)]))
        mean, square = moments / dist.get_world_size()
        var = square - mean * mean
        self.running_mean.lerp_(mean.detach(), 0.1)
        self.running_var.lerp_(var.detach(), 0.1)
        scale = self.weight * torch.rsqrt(var + self.eps)
        shape = [-1] + [1] * (x.dim() - 2)
        return torch.addcmul((self.bias - mean * scale).view(shape), x, scale.view(shape)).to(
            input.dtype
        )


def _in_step(work: dict[str, Work], device: str) -> Timings:
    """Ranks must make the same calls, so the turns are counted and not timed."""
    timings = Timings({name: [] for name in work}, {})
    for _ in range(_TURNS):
        for name, each in work.items():
            each()
            dist.barrier()
            start = time.perf_counter()
            for _ in range(_CALLS):
                each()
            torch.get_device_module(device).synchronize()
            timings.seconds[name].append((time.perf_counter() - start) / _CALLS)
    return timings


def _compare(shape: tuple[int, ...], settings: Settings) -> Row:
    input, gradient = settings.random(shape).requires_grad_(), settings.random(shape)
    layers = {"by hand": _ByHand, "ours": bn_ext.SyncBatchNorm}
    work: dict[str, Work] = {}
    for name, kind in layers.items():
        layer = kind(shape[1], **settings.parameter_options)
        work[name] = step(layer, layer, [input], gradient)
    check(work["ours"], work["by hand"], settings.dtype)
    group = collectives.active_group(None)
    moments, sums = (input.new_zeros(1, rows, shape[1], dtype=torch.float64) for rows in (3, 2))

    def communicate() -> None:
        if group is not None:
            collectives.gather(moments, group)
            collectives.total(sums, group)

    timings = _in_step(work | {"collectives": communicate}, settings.device)
    return {
        "name": f"world of {dist.get_world_size()}",
        "shape": "x".join(map(str, shape)),
        "step µs": timings.microseconds("ours"),
        "step x": timings.ratio("by hand", "ours"),
        "collectives %": round(100 * timings.ratio("collectives", "ours")),
        "bytes contributed": 0 if group is None else moments.nbytes + sums.nbytes,
    }


def _rank(rank: int, size: int, folder: str, settings: Settings) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=size, rank=rank)
    rows = [_compare(shape, settings) for shape in _SHAPES]
    torch.save(rows, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


def run(settings: Settings) -> Iterator[Row]:
    for size in tqdm((1, 2, 4), leave=False):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_rank, (size, folder, settings), size)
            yield from torch.load(f"{folder}/0.pt")
