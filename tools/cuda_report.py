"""Prints what can be counted of the CUDA kernels without a GPU, and fails if a budget is exceeded.

Instructions come from the build's sm_90 code, and plans from the simulator posing as an H100.
Counts are not times.
"""

import argparse
import itertools
import math
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import torch

import bn_ext
from benchmarks.harness.report import table
from benchmarks.harness.settings import WORKLOADS, Workload
from bn_ext import _kernels
from tests.support.targets import Target, on_kernels
from tools.machine_code import read_kernels

MOST_INSTRUCTIONS_AN_ACCESS = 40
FEWEST_KB_IN_FLIGHT = 64
RESIDENT_THREADS, REGISTERS, THREAD_SLOTS = 512, 65536, 2048
DROPOUT_THREADS = 384
MULTIPROCESSORS, HALF_OF_L2, SECTOR = 132, 25 << 20, 32
# An input of this many bytes must use this share of the multiprocessors.
LARGE_INPUT, SPREAD = 2_000_000, 0.9

DTYPES = torch.float32, torch.bfloat16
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
    if not kernel.family.startswith("lean"):
        return
    if kernel.stack_bytes:
        yield "it spills registers"
    drops = kernel.family == "lean, dropout"
    if resident_threads(kernel) < (DROPOUT_THREADS if drops else RESIDENT_THREADS):
        yield f"it takes {kernel.registers} registers"
    # Forward sums once, and every other loop comes with and without a residual for two activations.
    common = kernel.family == "lean, common"
    if common and len(kernel.loops) != (8 if kernel.backward else 5):
        yield f"{len(kernel.loops)} loops were found"
    for loop in kernel.loops:
        # Philox takes high products, and dropout has one loop for most activations.
        if loop.divides_or_switches and not drops:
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
    lean = kernel.family.startswith("lean")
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
    """Of a training step, by direction. Unless the kernels run, the tensors are never touched."""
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
    for launch in _kernels.module.take_launches(counts=True):
        found[launch["backward"]].append(launch)
    return found


def narrowest_strip(workload, dtype):
    """The bytes, in one operand, of the fewest channels that fill whole sectors."""
    samples, channels, *positions = workload.shape
    length = math.prod(positions)
    run = (length if workload.layout == "contiguous" else 1) * dtype.itemsize
    fewest = SECTOR // math.gcd(SECTOR, run)
    return samples * length * dtype.itemsize * (channels if channels % fewest else fewest)


def multiprocessors_used(plan):
    return min(plan["wave_strips"] * plan["slabs"], MULTIPROCESSORS)


def plan_breaches(workload, dtype, launches):
    """Each count that one direction of a step misses."""
    plan = launches[0]
    if len(launches) > 1:
        yield f"it takes {len(launches)} launches"
    is_large = math.prod(workload.shape) * dtype.itemsize >= LARGE_INPUT
    if is_large and multiprocessors_used(plan) < SPREAD * MULTIPROCESSORS:
        yield f"it uses {multiprocessors_used(plan)} multiprocessors"
    fits = narrowest_strip(workload, dtype) * (3 if plan["backward"] else 2) <= HALF_OF_L2
    if fits and plan["bytes_between_reads"] > HALF_OF_L2:
        yield f"it touches {plan['bytes_between_reads'] / 2**20:.1f} MiB between two reads"


def plan_row(workload, dtype, launches, kernels):
    plan = launches[0]
    family = "lean, common" if plan["lean"] else "general"
    key = str(dtype).removeprefix("torch."), plan["planes"], plan["backward"], family
    kernel = next(k for k in kernels if (k.dtype, k.planes, k.backward, k.family) == key)
    return {
        "workload": workload.name,
        "shape": str(workload),
        "kernel": title(kernel),
        "walk": "lean" if plan["lean"] else "general",
        "launches": len(launches),
        "memsets": sum(each["counters"] for each in launches),
        "grid": f"{plan['blocks']} x {plan['threads']}",
        "multiprocessors": multiprocessors_used(plan),
        "MiB between reads": plan["bytes_between_reads"] / 2**20,
        "waves": -(-plan["strips"] // plan["wave_strips"]),
        "strip": plan["strip_channels"],
        "slabs": plan["slabs"],
        "steps": plan["slab_steps"],
        "resident threads": resident_threads(kernel) // plan["threads"] * plan["threads"],
        "double": kernel.double_instructions * -(-plan["strip_channels"] // 32),
        "sectors": f"{plan['sector_share']:.0%}",
    }


def merges_of_a_strip():
    """Counted while the kernels run: a block that has merged a strip's totals announces it."""
    launches = launches_of(Workload("", (4096, 400)), torch.float32).values()
    return {plan["announcements"] / plan["strips"] for (plan,) in launches}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulator", type=Path, default="build/simulator", help="its folder")
    options = parser.parse_args()
    if "9.0" not in _kernels.module.cuda_architectures:
        parser.error("the build has no sm_90 code: it needs nvcc, and TORCH_CUDA_ARCH_LIST=9.0")
    kernels = sorted(read_kernels(_kernels.module.__file__), key=lambda k: (k.family, title(k)))
    print(table(list(map(kernel_row, kernels))), end="\n\n")

    failures = [f"{title(k)} ({k.family}): {breach}" for k in kernels for breach in breaches(k)]

    with Target("sim-h100", options.simulator).activated():
        host, rows, merges = _kernels.module.host, [], merges_of_a_strip()
        host.runs_kernels = False
        for dtype, workload in itertools.product(DTYPES, WORKLOADS + RESNET):
            for launches in launches_of(workload, dtype).values():
                rows.append(row := plan_row(workload, dtype, launches, kernels))
                found = plan_breaches(workload, dtype, launches)
                failures += [f"{workload}, {row['kernel']}: {breach}" for breach in found]
        print(table(rows), end="\n\n")
        print("Merges of a strip's totals:", ", ".join(f"{count:g}" for count in merges))
        if merges != {1}:
            failures.append("a strip's totals are not merged exactly once")
        host.calls = []
        launches_of(WORKLOADS[0], torch.float32)
        print("CUDA calls of a small step besides its launches:", ", ".join(host.calls))

    print("\n".join(["Over budget:", *failures]) if failures else "Every count is within budget.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
