"""Measures bn_ext beside PyTorch. A column marked x says how many times as fast bn_ext is."""

import argparse
import ctypes
import json
from pathlib import Path

import torch

from . import (
    accuracy,
    awkward,
    chain,
    compiled,
    extras,
    interfaces,
    layer,
    memory,
    models,
    modes,
    overlap,
    report,
    residual,
    sweep,
    sync,
)
from .networks import NETWORKS
from .public_models import PUBLIC_MODELS
from .settings import WORKLOADS, Settings, Workload

_GPU_SUITES = (modes, residual, overlap)
_SUITES = {
    suite.__name__.rpartition(".")[2]: suite
    for suite in (
        layer,
        chain,
        extras,
        awkward,
        interfaces,
        sweep,
        models,
        memory,
        compiled,
        sync,
        accuracy,
        *_GPU_SUITES,
    )
}


def _keep_pages() -> None:
    """As MALLOC_MMAP_MAX_=0 and an endless MALLOC_TRIM_THRESHOLD_: no page faults once warm."""
    mallopt, mmap_max, trim_threshold = ctypes.CDLL(None).mallopt, -4, -1
    mallopt(mmap_max, 0)
    mallopt(trim_threshold, -1)


def main() -> None:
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
    add("--shape", type=Workload.parse, nargs="+", default=WORKLOADS, help=Workload.parse.__doc__)
    add("--model", nargs="+", default=[], choices=[*PUBLIC_MODELS, *NETWORKS])
    add("--compile", action="store_true", help="also time the layers under torch.compile")
    add("--seconds", type=float, default=0.25, help="for each contender in each comparison")
    add("--keep-pages", action="store_true", help="have glibc keep freed memory, as jemalloc does")
    add("--seed", type=int, default=0)
    add("--count", type=int, default=100, help="the number of shapes in a sweep")
    add("--elements", type=float, nargs=2, default=(100, 3e7), help="the range of their sizes")
    add("--json", type=Path, help="a file for the results, with each contender's time and faults")
    arguments = parser.parse_args()
    if torch.device(arguments.device).type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")

    if arguments.keep_pages:
        _keep_pages()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(arguments.seed)
    settings = Settings(
        device=arguments.device,
        dtype=getattr(torch, arguments.dtype),
        workloads=arguments.shape,
        networks=arguments.model,
        seconds=arguments.seconds,
        compile=arguments.compile,
        seed=arguments.seed,
        count=arguments.count,
        elements=tuple(arguments.elements),
    )
    run = report.describe(settings) | {"keeps pages": arguments.keep_pages}
    rows = list(_SUITES[arguments.suite].run(settings))
    summary = report.summarize(rows)
    print(", ".join(f"{name}: {value}" for name, value in run.items()), end="\n\n")
    print(report.table(rows + summary))
    if arguments.json:
        arguments.json.write_text(
            json.dumps({"run": run, "rows": rows, "summary": summary}, indent=1)
        )


if __name__ == "__main__":
    main()
