"""Builds for the card present, then tests, sanitizes and times the kernels, into one report.

It uses the torch of the Python that runs it. With the wheels of `make gpu-wheels` in wheelhouse/,
it needs no network.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.settings import WORKLOADS

ROOT = Path(__file__).parent.parent
WHEELS, WORK = ROOT / "wheelhouse", ROOT / "build/gpu-check"
TOOLS = WORK / "tools"
TOTAL_SECONDS = 470
# These import packages that are not among the requirements, and have no test for a GPU.
SKIPPED_FILES = ["examples", "package"]
# Early, middle and late maps of a ResNet, as NCHW and as NHWC.
IMAGE_SHAPES = [
    shape + layout
    for shape in ("64x64x56x56", "64x256x14x14", "64x2048x7x7")
    for layout in ("", ":transposed")
]


@dataclasses.dataclass
class Job:
    title: str
    command: list
    package: str | None = None  # one that it needs, and that is not among the requirements


class Stage:
    """Jobs that run side by side. They may take `seconds`, and what earlier stages left over."""

    def __init__(self, seconds, *jobs):
        self.seconds, self.jobs = seconds, jobs


def build_stages():
    source = ["--no-index", "--find-links", WHEELS] if WHEELS.exists() else []
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", TOOLS, *source]
    configure = [
        *("cmake", "--fresh", "-G", "Ninja", "-S", "csrc", "-B", WORK / "native"),
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={ROOT / 'bn_ext'}",
    ]
    return [
        Stage(30, Job("tools", [*install, "-r", ROOT / "tests/requirements-gpu.txt"])),
        # The second job lets torch.compile find our target, as the Makefile does.
        Stage(
            15,
            Job("configure", configure),
            Job(
                "entry point",
                [sys.executable, "-c", "import setuptools; setuptools.setup()", "egg_info"],
            ),
        ),
        Stage(95, Job("build", ["cmake", "--build", WORK / "native"])),
    ]


def correctness_jobs(on_gpu):
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no"]
    pytest += ["--targets", "cuda" if on_gpu else "portable"]
    skipped = [f"--ignore=tests/test_{name}.py" for name in SKIPPED_FILES]
    yield Job("self-check", [sys.executable, "-m", "bn_ext"])
    yield Job("tests", [*pytest, "-n", min(os.cpu_count(), 8), *skipped])
    for tool in ("memcheck", "racecheck", "synccheck") if on_gpu else ():
        # Without the cache, each tensor is an allocation of its own, whose edges the tool can see.
        sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer"]
        sanitizer += ["--error-exitcode=1", "--tool", tool, "--kernel-name", "kns=2bn4cuda"]
        yield Job(tool, [*sanitizer, *pytest, "tests/test_gpu.py", "-k", "sanitizer"])


def timing_stages(on_gpu, folder):
    def timing(seconds, title, suite, *options, package=None):
        command = [sys.executable, "-m", "benchmarks", suite, *options, "--seconds", 0.02]
        command += ["--device", "cuda" if on_gpu else "cpu"]
        results = folder / f"{title.replace(',', '').replace(' ', '-')}.json"
        return Stage(seconds, Job(title, [*command, "--json", results], package))

    shapes = ["--shape", *(each.name for each in WORKLOADS), *IMAGE_SHAPES]
    half = ["--dtype", "bfloat16"]
    yield timing(35, "layer, float32", "layer", *shapes)
    yield timing(35, "launch modes", "modes", *shapes)
    yield timing(35, "layer, bfloat16", "layer", *shapes, *half)
    yield timing(15, "ReLU with a residual", "residual", "--shape", *IMAGE_SHAPES, *half)
    if on_gpu:
        few = ["--shape", "recommender", "sparse-voxels", "full-graph"]
        yield timing(15, "beside a long kernel", "overlap", *few)
    yield timing(35, "resnet18", "models", "--model", "resnet18", package="torchvision")
    yield timing(30, "beside torch.compile", "layer", "--compile", "--shape", "recommender")


def run_job(job, deadline):
    """Returns its verdict, its seconds and the end of its output."""
    if job.package and not importlib.util.find_spec(job.package):
        return "NOT INSTALLED", 0, f"This needs {job.package}, which {sys.executable} lacks."
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(
                list(map(str, job.command)),
                cwd=ROOT,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            verdict = "passed" if process.wait(max(deadline - start, 0)) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            verdict = "OUT OF TIME"
        except FileNotFoundError as error:
            return "NOT INSTALLED", 0, str(error)
        log.seek(0)
        return verdict, time.monotonic() - start, log.read()[-20_000:]


def write_report(file, results):
    lines = ["# GPU check", "", "| job | result | seconds |", "| --- | --- | --- |"]
    lines += [f"| {title} | {verdict} | {took:.0f} |" for title, verdict, took, _ in results]
    for title, _, _, output in results:
        lines += ["", f"## {title}", "", "```", output.strip(), "```"]
    file.write_text("\n".join(lines) + "\n")


def run_stages(stages, file):
    """Returns whether all passed. A job that hangs cannot take the time of the later ones."""
    results, deadline = [], time.monotonic()
    for stage in stages:
        deadline += stage.seconds
        with ThreadPoolExecutor(len(stage.jobs)) as pool:
            outcomes = [pool.submit(run_job, job, deadline) for job in stage.jobs]
        for job, outcome in zip(stage.jobs, outcomes, strict=True):
            results.append((job.title, *outcome.result()))
            print(f"{job.title}: {outcome.result()[0]}", flush=True)
        write_report(file, results)
    return all(verdict == "passed" for _, verdict, _, _ in results)


def all_stages(on_gpu, folder):
    correctness = Stage(130, *correctness_jobs(on_gpu))
    return [*build_stages(), correctness, *timing_stages(on_gpu, folder)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-report", help="a folder")
    parser.add_argument("--rehearse", action="store_true", help="use the CPU in the GPU's place")
    options = parser.parse_args()
    on_gpu = not options.rehearse
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --rehearse runs the stages without one")
    card = torch.cuda.get_device_capability() if on_gpu else (9, 0)

    shutil.rmtree(TOOLS, ignore_errors=True)
    TOOLS.mkdir(parents=True)
    path = TOOLS / "cmake/data/bin", TOOLS / "bin", os.environ["PATH"], "/usr/local/cuda/bin"
    os.environ.update(
        PYTHONPATH=os.pathsep.join(map(str, (ROOT, TOOLS))),
        PATH=os.pathsep.join(map(str, path)),
        TORCH_CUDA_ARCH_LIST="{}.{}".format(*card),
        BN_EXT_CUDA="1",
        TQDM_DISABLE="1",
    )
    folder = options.report.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    passed = run_stages(all_stages(on_gpu, folder), folder / "report.md")
    print(f"The report is {folder / 'report.md'}")
    return not passed


if __name__ == "__main__":
    sys.exit(main())
