"""A GPU's training step, in µs, alone and while a long kernel runs on another stream."""

import statistics
import time
from collections.abc import Iterator

import torch

from benchmarks.harness.operations import check_layer, operands_of, stock_and_ours, work_of
from benchmarks.harness.settings import WORKLOADS, Row, Settings
from benchmarks.harness.timing import Work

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
    for workload in settings.workloads or WORKLOADS:
        stock, ours = stock_and_ours(workload.shape, settings)
        operands = operands_of(workload, settings)
        check_layer(ours, stock, *operands)
        row: Row = {"name": workload.name, "shape": str(workload)}
        for name, layer in (("stock", stock), ("ours", ours)):
            work = work_of("step", layer, *operands)
            row[f"{name}, alone"] = _microseconds(work, None)
            row[f"{name}, beside"] = _microseconds(work, other_stream)
        yield row
