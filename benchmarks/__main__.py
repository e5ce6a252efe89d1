"""Measures bn_ext beside PyTorch. A column marked x says how many times as fast bn_ext is."""

import argparse
import json
import os
import sys
from pathlib import Path

import torch

from benchmarks.harness import report
from benchmarks.harness.allocator import keep_pages
from benchmarks.harness.settings import Settings, Workload
from benchmarks.models.catalog import MODELS
from benchmarks.suites import (
    accuracy,
    awkward,
    chain,
    compiled,
    crossover,
    dropout,
    extras,
    fold,
    frozen,
    interfaces,
    layer,
    memory,
    models,
    overlap,
    residual,
    resnet,
    sweep,
    sync,
)

_SUITES = {
    suite.__name__.rpartition(".")[2]: suite
    for suite in (
        *(layer, chain, extras, awkward, interfaces, sweep, sync, accuracy),
        *(dropout, models, frozen, memory, compiled, crossover, fold),
        *(resnet, residual, overlap),  # mainly for a GPU
    )
}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"{name:11} {suite.__doc__}" for name, suite in _SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suite", nargs="?", default="layer", choices=_SUITES)
    add("--device", default="cpu")
    add("--dtype", default="float32", choices=["float32", "bfloat16", "float16", "float64"])
    add("--threads", type=int, default=torch.get_num_threads())
    add("--shape", type=Workload.parse, nargs="+", default=[], help=Workload.parse.__doc__)
    add(
        "--networks",
        "--model",
        nargs="+",
        default=[],
        choices=MODELS,
        metavar="NAME",
        help=f"the models, in place of the suite's own: {', '.join(MODELS)}",
    )
    add("--compile", action="store_true", help="bring Inductor into layer, memory and resnet")
    add("--seconds", type=float, default=0.25, help="scales the timings; 0 is one turn")
    add("--keep-pages", action="store_true", help="have glibc keep freed memory, as jemalloc does")
    add("--seed", type=int, default=0)
    add("--count", type=int, default=8, help="the number of random shapes in a sweep")
    add("--elements", type=float, nargs=2, default=(100, 4e6), help="the range of their sizes")
    add("--json", type=Path, help="a file for the results, with each contender's time and faults")
    arguments = parser.parse_args()
    if torch.device(arguments.device).type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    return arguments


def main() -> None:
    arguments = _parse_arguments()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports each start and stop
    if arguments.keep_pages:
        keep_pages()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(arguments.seed)
    settings = Settings(
        device=arguments.device,
        dtype=getattr(torch, arguments.dtype),
        workloads=arguments.shape,
        networks=arguments.networks,
        seconds=arguments.seconds,
        compile=arguments.compile,
        seed=arguments.seed,
        count=arguments.count,
        elements=tuple(arguments.elements),
    )
    run = {"suite": arguments.suite, **report.describe(settings)}
    run["keeps pages"] = arguments.keep_pages
    rows = []
    # A run that fails or is stopped still reports the rows that it has.
    try:
        for row in _SUITES[arguments.suite].run(settings):
            rows.append(row)
            if arguments.json:
                results = {"run": run, "rows": rows, "summary": report.summarize(rows)}
                arguments.json.write_text(json.dumps(results, indent=1))
    finally:
        if rows:
            print(", ".join(f"{name}: {value}" for name, value in run.items()), end="\n\n")
            print(report.table(rows + report.summarize(rows)), flush=True)
    if failures := [row["failure"] for row in rows if "failure" in row]:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
