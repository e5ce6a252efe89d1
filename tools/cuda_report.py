"""Prints what can be counted of the CUDA kernels without a GPU, and fails if a budget is exceeded.

Instructions come from the build's sm_90 code, and plans from the simulator posing as an H100.
Counts are not times.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import torch

import bn_ext
from benchmarks.report import table
from benchmarks.settings import WORKLOADS, Workload
from bn_ext import _kernels
from tests.support.targets import Target, on_kernels
from tools.machine_code import read_kernels

MOST_INSTRUCTIONS_AN_ACCESS = 40
FEWEST_KB_IN_FLIGHT = 64
RESIDENT_THREADS, REGISTERS, THREAD_SLOTS = 512, 65536, 2048

_RESNET_MAPS = [(64, 112), (64, 56), (256, 56), (128, 28), (512, 28), (256, 14), (1024, 14)]
RESNET = [
    Workload(name, (128, channels, side, side), layout)
    for name, layout in [("resnet NCHW", "contiguous"), ("resnet NHWC", "transposed")]
    for channels, side in [*_RESNET_MAPS, (512, 7), (2048, 7)]
]


def kilobytes_in_flight(loop):
    return loop.packs_in_flight * 16 * RESIDENT_THREADS // 1024


def resident_threads(kernel):
    """Registers are handed out eight at a time, and warps to four schedulers."""
    return REGISTERS // (-(-kernel.registers // 8) * 8) // 128 * 128


def breaches(kernel):
    """Each budget that a lean kernel exceeds."""
    if kernel.family == "general":
        return
    if kernel.stack_bytes:
        yield "it spills registers"
    if resident_threads(kernel) < RESIDENT_THREADS:
        yield f"it takes {kernel.registers} registers"
    # Forward sums once, and every other loop comes with and without a residual for two activations.
    common = kernel.family == "lean, common"
    if common and len(kernel.loops) != (8 if kernel.backward else 5):
        yield f"{len(kernel.loops)} loops were found"
    for loop in kernel.loops:
        if loop.divides_or_switches:
            yield "a loop divides or switches"
        if loop.has_narrow_access:
            yield "a loop moves less than 16 bytes at once"
        if common and loop.instructions_an_access > MOST_INSTRUCTIONS_AN_ACCESS:
            yield f"a loop takes {loop.instructions_an_access:.1f} instructions an access"
        if common and kilobytes_in_flight(loop) < FEWEST_KB_IN_FLIGHT:
            yield f"a loop has {kilobytes_in_flight(loop)} KB in flight"


def title(kernel):
    layout = "planes" if kernel.planes else "columns"
    return f"{kernel.dtype} {layout} {'backward' if kernel.backward else 'forward'}"


def kernel_row(kernel):
    counts = sorted(loop.instructions_an_access for loop in kernel.loops)
    in_flight = sorted(map(kilobytes_in_flight, kernel.loops))
    lean = kernel.family != "general"
    return {
        "family": kernel.family,
        "kernel": title(kernel),
        "loops": len(counts),
        "instructions an access: best": counts[0],
        "median": statistics.median(counts),
        "worst": counts[-1],
        "KB in flight": f"{in_flight[0]} to {in_flight[-1]}" if lean else "",
        "double": kernel.double_instructions,
        "registers": kernel.registers,
        "stack": kernel.stack_bytes,
        "occupancy": f"{resident_threads(kernel) / THREAD_SLOTS:.0%}",
    }


def launches_of(workload, dtype):
    """Of a training step, by direction. No kernel runs, so the tensors are never touched."""
    shape = workload.shape

    def empty(layout):
        if layout == "contiguous":
            return torch.empty(shape, dtype=dtype)
        return torch.empty(shape[0], *shape[2:], shape[1], dtype=dtype).movedim(-1, 1)

    input = empty(workload.layout).requires_grad_()
    layer = (bn_ext.BatchNorm2d if len(shape) == 4 else bn_ext.BatchNorm1d)(shape[1])
    with on_kernels(2):
        output = layer(input)
        torch.autograd.grad(output, [input, *layer.parameters()], torch.empty_like(output))
    found = defaultdict(list)
    for launch in _kernels.module.take_launches(with_sectors=True):
        found[launch["backward"]].append(launch)
    return found


def plan_rows(workload, dtype, kernels):
    for backward, launches in launches_of(workload, getattr(torch, dtype)).items():
        plan = launches[0]
        key = dtype, plan["planes"], backward, "lean, common" if plan["lean"] else "general"
        kernel = next(k for k in kernels if (k.dtype, k.planes, k.backward, k.family) == key)
        barriers = 1 + bool(plan["bundles"]) if plan["cooperative"] else 0
        yield {
            "workload": workload.name,
            "shape": str(workload),
            "kernel": title(kernel),
            "walk": "lean" if plan["lean"] else "general",
            "mode": "cooperative" if barriers else "staged" if plan["slabs"] > 1 else "owned",
            "launches": len(launches),
            "barriers": barriers,
            "grid": f"{plan['blocks']} x {plan['threads']}",
            "strip": plan["strip_channels"],
            "slabs": plan["slabs"],
            "steps": plan["slab_steps"],
            "resident threads": resident_threads(kernel) // plan["threads"] * plan["threads"],
            "double": kernel.double_instructions * -(-plan["strip_channels"] // 32),
            "sectors": f"{plan['sector_share']:.0%}",
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulator", type=Path, default="build/simulator", help="its folder")
    options = parser.parse_args()
    if "9.0" not in _kernels.module.cuda_architectures:
        parser.error("the build has no sm_90 code: it needs nvcc, and TORCH_CUDA_ARCH_LIST=9.0")
    kernels = sorted(read_kernels(_kernels.module.__file__), key=lambda k: (k.family, title(k)))
    print(table(list(map(kernel_row, kernels))), end="\n\n")

    with Target("sim-h100", options.simulator).activated():
        _kernels.module.host.runs_kernels = False
        rows = [
            row
            for dtype in ("float32", "bfloat16")
            for workload in WORKLOADS + RESNET
            for row in plan_rows(workload, dtype, kernels)
        ]
        print(table(rows), end="\n\n")
        _kernels.module.host.calls = []
        launches_of(WORKLOADS[0], torch.float32)
        print("CUDA calls of a step besides its launches:", ", ".join(_kernels.module.host.calls))

    failures = [f"{title(k)} ({k.family}): {breach}" for k in kernels for breach in breaches(k)]
    print("\n".join(["Over budget:", *failures]) if failures else "Every loop is within budget.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
