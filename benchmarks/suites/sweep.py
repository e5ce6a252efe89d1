"""Dense shapes on each allocator and instruction set, worst first. Fails if one loses to stock."""

import functools
import itertools
import math
import multiprocessing
import os
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
from torch import Tensor, nn
from tqdm import tqdm

from benchmarks.harness.allocator import keep_pages
from benchmarks.harness.operations import check_layer, operands_of, stock_and_ours, work_of
from benchmarks.harness.settings import Row, Settings, Workload
from benchmarks.harness.timing import Timings, Work, compete
from bn_ext import _kernels

_SHAPES = [
    # Rows that lie a power of two apart fall into the same few sets of a cache.
    *(
        f"{2**elements // width}x{width}"
        for elements in (18, 21)
        for width in (16, 64, 256, 1024, 2048, 4096, 8192, 16384)
    ),
    *("32768x256", "4096x2048", "512x16384", "2048x8192"),
    *("32x64", "256x256", "3000x768", "8000x176", "8000x256"),
    *("32x256x512", "32x64x32x32", "32x64x32x32:transposed", "24x176x333:transposed"),
]
# Where the input starts in its allocation, in bytes. The last is in the middle of a cache line.
_OFFSETS = (0, 1088, 2064)
_OPERATIONS = ("step", "evaluation", "consumed")
# Two copies of one contender differ by up to this much.
_NOISE = 0.05
_QUICK_TURNS, _CAREFUL_SECONDS = 3, 0.25


def _size(chance: random.Random, most: float) -> int:
    size = round(most ** chance.random())
    return chance.choice([size, size, size | 1, 2 ** size.bit_length() // 2, 1 + size % 3])


def _random_workload(chance: random.Random, fewest: float, most: float) -> Workload:
    elements = fewest * (most / fewest) ** chance.random()
    channels = _size(chance, min(elements / 8, 20_000))
    if chance.random() < 0.35:
        return Workload("", (math.ceil(elements / channels), channels))
    length = _size(chance, elements / channels)
    shape = math.ceil(elements / channels / length), channels, length
    return Workload("", shape, chance.choice(["contiguous", "contiguous", "transposed"]))


def _moved(tensor: Tensor, offset: int) -> Tensor:
    """A copy of a dense tensor, that starts `offset` bytes into its allocation."""
    skipped = offset // tensor.element_size()
    memory = tensor.new_empty(skipped + tensor.numel())
    copy = memory.as_strided(tensor.shape, tensor.stride(), skipped).copy_(tensor.detach())
    return copy.detach().requires_grad_(tensor.requires_grad)


def _consumed(work: Callable[[], Tensor]) -> Tensor:
    """Reads the output as the next layer would, which is slower if it has left the cache."""
    return work().sum()


def _contenders(
    operation: str, layers: dict[str, nn.Module], input: Tensor, gradient: Tensor
) -> dict[str, Work]:
    if operation == "step":
        return {key: work_of("step", each, input, gradient) for key, each in layers.items()}
    work: dict[str, Callable[[], Tensor]] = {
        key: functools.partial(each.eval(), input) for key, each in layers.items()
    }
    work["doubling"] = lambda: input * 2
    if operation == "consumed":
        return {key: functools.partial(_consumed, each) for key, each in work.items()}
    return dict(work)


def loses(timings: Timings) -> bool:
    return timings.ratio("stock", "ours") < 1 - _NOISE


def settled(quick: Timings, time_carefully: Callable[[], Timings]) -> Timings:
    """The timings to believe. A loss stands only if two careful timings repeat it."""
    timings = quick
    for _ in range(2):
        if loses(timings):
            timings = time_carefully()
    return timings


def compare(workload: Workload, settings: Settings) -> Row:
    """Each figure is that of the worst address."""
    stock, ours = stock_and_ours(workload.shape, settings)
    operands = operands_of(workload, settings)
    check_layer(ours, stock, _moved(operands[0], _OFFSETS[-1]), operands[1])
    found: dict[str, list[Timings]] = {operation: [] for operation in _OPERATIONS}
    for offset in _OFFSETS:
        input, gradient = (_moved(each, offset) for each in operands)
        for operation in _OPERATIONS:
            work = _contenders(operation, {"stock": stock, "ours": ours}, input, gradient)
            time = functools.partial(compete, work, "cpu")
            with torch.set_grad_enabled(operation == "step"):
                quick = time(settings.seconds / 50, _QUICK_TURNS)
                found[operation].append(settled(quick, functools.partial(time, _CAREFUL_SECONDS)))

    row: Row = {"name": str(workload), "MB": operands[0].nbytes / 1e6}
    for operation, timings in found.items():
        row[f"{operation} x"] = min(each.ratio("stock", "ours") for each in timings)
        if operation != "step":
            row[f"{operation} / doubling"] = max(each.ratio("ours", "doubling") for each in timings)
    if lost := [operation for operation, timings in found.items() if any(map(loses, timings))]:
        row["failure"] = f"{workload} loses to stock in: {', '.join(lost)}"
    return row


def _sweep(workloads: list[Workload], settings: Settings, threads: int, keeps: bool) -> list[Row]:
    torch.set_num_threads(threads)
    torch.manual_seed(settings.seed)
    if keeps:
        keep_pages()
    conditions = {
        "instructions": _kernels.module.instruction_set(),
        "allocator": "keeps pages" if keeps else "default",
    }
    return [compare(each, settings) | conditions for each in tqdm(workloads, leave=False)]


def _environments() -> list[dict[str, str]]:
    """The variables that hold both sides to each vector instruction set of this processor."""
    names = [each for each in _kernels.module.instruction_sets() if each != "portable"]
    if "BN_EXT_CPU" in os.environ or not names:
        return [{}]
    return [{"BN_EXT_CPU": name, "ATEN_CPU_CAPABILITY": name} for name in names]


def run(settings: Settings) -> Iterator[Row]:
    if settings.device != "cpu":
        raise SystemExit("this suite is for the CPU")
    chance = random.Random(settings.seed)
    workloads = settings.workloads or [
        *map(Workload.parse, _SHAPES),
        *(_random_workload(chance, *settings.elements) for _ in range(settings.count)),
    ]
    rows, spawn = [], multiprocessing.get_context("spawn")
    # Neither torch's instruction set nor the allocator can be changed back within a process.
    for variables, keeps in itertools.product(_environments(), (False, True)):
        with mock.patch.dict(os.environ, variables), ProcessPoolExecutor(1, spawn) as process:
            rows += process.submit(
                _sweep, workloads, settings, torch.get_num_threads(), keeps
            ).result()
    yield from sorted(rows, key=lambda row: min(row[f"{each} x"] for each in _OPERATIONS))
