"""The layer against stock's, on each workload."""

import copy
import statistics
from collections.abc import Iterator

import torch
from tqdm import tqdm

from .operations import OPERATIONS, check_layer, limit_of, stock_and_ours, work_of
from .settings import Row, Settings, Workload
from .timing import compete, replayed


def compare(workload: Workload, settings: Settings, gradient_layout: str | None = None) -> Row:
    stock, ours = stock_and_ours(workload.shape, settings)
    input = settings.random(workload.shape, workload.layout).requires_grad_()
    like_output = workload.layout if input.dim() > 3 else "contiguous"
    gradient = settings.random(workload.shape, gradient_layout or like_output)
    check_layer(ours, stock, input, gradient)
    layers: dict[str, object] = {"stock": stock, "ours": ours}
    if settings.compile:
        torch.compiler.reset()
        layers["compiled stock"] = torch.compile(copy.deepcopy(stock), dynamic=False)
        layers["compiled ours"] = torch.compile(copy.deepcopy(ours), dynamic=False)

    row: Row = {"name": workload.name, "shape": str(workload), "details": {}}
    for operation in OPERATIONS:
        with torch.set_grad_enabled(operation != "evaluation"):
            work = {
                name: work_of(operation, each, input, gradient) for name, each in layers.items()
            }
            work["limit"] = limit_of(operation, input)
            if input.is_cuda:
                work |= {
                    f"replayed {name}": replayed(work[name]) for name in ("stock", "ours", "limit")
                }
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
    for workload in tqdm(settings.workloads, leave=False):
        yield compare(workload, settings)
