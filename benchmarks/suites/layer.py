"""The layer against stock's, on each workload."""

import copy
import statistics
from collections.abc import Iterator

import torch
from tqdm import tqdm

from benchmarks.harness.operations import (
    OPERATIONS,
    check_layer,
    copies_of,
    limit_of,
    operands_of,
    stock_and_ours,
    work_of,
)
from benchmarks.harness.settings import WORKLOADS, Row, Settings, Workload
from benchmarks.harness.timing import compete, replayed, rotated


def compare(workload: Workload, settings: Settings, gradient_layout: str | None = None) -> Row:
    stock, ours = stock_and_ours(workload.shape, settings)
    input, gradient = operands_of(workload, settings, gradient_layout)
    check_layer(ours, stock, input, gradient)
    layers: dict[str, object] = {"stock": stock, "ours": ours}
    if settings.compile:
        torch.compiler.reset()
        layers["compiled stock"] = torch.compile(copy.deepcopy(stock), dynamic=False)
        layers["compiled ours"] = torch.compile(copy.deepcopy(ours), dynamic=False)

    copies = copies_of(input, gradient)
    row: Row = {"name": workload.name, "shape": str(workload), "details": {}}
    for operation in OPERATIONS:
        with torch.set_grad_enabled(operation != "evaluation"):
            works = {
                name: [work_of(operation, layer, *each) for each in copies]
                for name, layer in layers.items()
            }
            work = {name: rotated(*each) for name, each in works.items()}
            if input.is_cuda:
                works["limit"] = [limit_of(operation, input) for _ in copies]
                for name in ("stock", "ours", "limit"):
                    work[f"replayed {name}"] = replayed(*works[name])
            else:
                work["limit"] = limit_of(operation, input)
            timings = compete(work, settings.device, settings.seconds)
        row[f"{operation} µs"] = timings.microseconds("ours")
        row[f"{operation} x"] = timings.ratio("stock", "ours")
        if settings.compile:
            row[f"{operation} x compiled"] = timings.ratio("compiled stock", "ours")
        prefix = "replayed " * input.is_cuda
        if input.is_cuda:
            row[f"{operation} x replayed"] = timings.ratio("replayed stock", "replayed ours")
        row[f"{operation} / limit"] = timings.ratio(f"{prefix}ours", f"{prefix}limit")
        row["details"][operation] = {
            name: {
                "µs": timings.microseconds(name),
                "faults": statistics.median(timings.faults[name]),
            }
            for name in work
        }
    return row


def run(settings: Settings) -> Iterator[Row]:
    for workload in tqdm(settings.workloads or WORKLOADS, leave=False):
        yield compare(workload, settings)
