"""A step on awkward input, beside our own step on plain input of the same size."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import bn_ext
from benchmarks.harness.operations import check, step, stock_and_ours
from benchmarks.harness.settings import Row, Settings, Workload
from benchmarks.harness.timing import Work, compete

# Each kind gives an input, the layer's options and the call's keywords.
type Case = tuple[Tensor, dict[str, Any], dict[str, Any]]


def _masked(shape: tuple[int, ...], settings: Settings) -> Case:
    lengths = torch.randint(1, shape[2] + 1, (shape[0], 1), device=settings.device)
    mask = torch.arange(shape[2], device=settings.device) < lengths
    return settings.random(shape), {}, {"mask": mask}


def _time_major(shape: tuple[int, ...], settings: Settings) -> Case:
    samples, channels, length = shape
    return settings.random((length, samples, channels)).permute(1, 2, 0), {}, {}


def _ghost_batches(size: int, shape: tuple[int, ...], settings: Settings) -> Case:
    return settings.random(shape), {"ghost_batch_size": size}, {}


def _sliced(shape: tuple[int, ...], settings: Settings) -> Case:
    return settings.random(shape, "sliced"), {}, {}


KINDS: dict[str, tuple[Callable[..., Case], list[tuple[int, ...]]]] = {
    "mask over short sequences": (_masked, [(4096, 64, 4), (2048, 48, 10), (512, 96, 20)]),
    "time-major": (_time_major, [(64, 256, 100), (512, 32, 50), (1024, 128, 8)]),
    "ghost batches of 8": (functools.partial(_ghost_batches, 8), [(4096, 256), (8192, 32)]),
    "ghost batches of 32": (functools.partial(_ghost_batches, 32), [(4096, 256), (16384, 32)]),
    "narrow slice": (_sliced, [(200_000, 3), (100_000, 12), (50_000, 24)]),
}


def awkward_and_plain(name: str, shape: tuple[int, ...], settings: Settings) -> dict[str, Work]:
    input, options, keywords = KINDS[name][0](shape, settings)
    _, plain = stock_and_ours(shape, settings)
    layer, gradient = bn_ext.convert(copy.deepcopy(plain), **options), settings.random(shape)
    dense = input.detach().contiguous().requires_grad_()
    work: dict[str, Work] = {
        "awkward": step(
            functools.partial(layer, **keywords), layer, [input.requires_grad_()], gradient
        ),
        "plain": step(plain, plain, [dense], gradient),
    }
    exact = copy.deepcopy(layer).double()
    wide = [dense.detach().double().requires_grad_()]
    expected = step(functools.partial(exact, **keywords), exact, wide, gradient.double())
    check(work["awkward"], expected, settings.dtype)
    return work


def run(settings: Settings) -> Iterator[Row]:
    cases = [(name, shape) for name, (_, shapes) in KINDS.items() for shape in shapes]
    for name, shape in tqdm(cases, leave=False):
        work = awkward_and_plain(name, shape, settings)
        timings = compete(work, settings.device, settings.seconds)
        yield {
            "name": name,
            "shape": str(Workload("", shape)),
            "step µs": timings.microseconds("awkward"),
            "/ our plain step": timings.ratio("awkward", "plain"),
        }
