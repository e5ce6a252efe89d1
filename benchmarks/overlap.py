"""A GPU's training step, in µs, alone and while a long kernel runs on another stream."""

import os
import statistics
import time
from collections.abc import Iterator
from unittest import mock

import torch

from .operations import check_layer, operands_of, stock_and_ours, work_of
from .settings import Row, Settings
from .timing import Work

# About 10 ms in one thread, which like a waiting collective holds on to one multiprocessor.
_LONG_KERNEL_CYCLES = 20_000_000
_TURNS = 7


def _microseconds(work: Work, beside: torch.cuda.Stream | None) -> float:
    seconds = []
    for _ in range(_TURNS):
        torch.cuda.synchronize()
        if beside is not None:
            with torch.cuda.stream(beside):
                torch.cuda._sleep(_LONG_KERNEL_CYCLES)
        start = time.perf_counter()
        work()
        torch.cuda.current_stream().synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) * 1e6


def run(settings: Settings) -> Iterator[Row]:
    if torch.device(settings.device).type != "cuda":
        raise SystemExit("this suite needs --device cuda")
    other_stream = torch.cuda.Stream()
    for workload in settings.workloads:
        stock, ours = stock_and_ours(workload.shape, settings)
        operands = operands_of(workload, settings)
        check_layer(ours, stock, *operands)
        row: Row = {"name": workload.name, "shape": str(workload)}
        contenders = [("stock", stock, "1"), ("ours", ours, "1"), ("not cooperative", ours, "0")]
        for name, layer, cooperative in contenders:
            work = work_of("step", layer, *operands)
            with mock.patch.dict(os.environ, BN_EXT_COOPERATIVE=cooperative):
                row[f"{name}, alone"] = _microseconds(work, None)
                row[f"{name}, beside"] = _microseconds(work, other_stream)
        yield row
