"""Builds for the card present, then tests, sanitizes and times the kernels, into one report.

It uses the torch of the Python that runs it. With the wheels of `make gpu-wheels` in wheelhouse/,
it needs no network.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
WHEELS, WORK = ROOT / "wheelhouse", ROOT / "build/gpu-check"
TOTAL_SECONDS = 470
REQUIREMENTS = ROOT / "tests/requirements-gpu.txt"
# These import packages that are not among the requirements, and have no test for a GPU.
SKIPPED_FILES = ["examples", "package"]


class Report:
    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.stages = folder, []
        self.deadline = time.monotonic() + TOTAL_SECONDS

    def run(self, title, seconds, *command):
        """A stage gets at most `seconds`, so that one that hangs leaves time for the others."""
        start = time.monotonic()
        seconds = min(seconds, self.deadline - start)
        log = WORK / "stage.log"
        try:
            with log.open("w") as file:
                process = subprocess.Popen(
                    list(map(str, command)),
                    cwd=ROOT,
                    stdout=file,
                    stderr=file,
                    start_new_session=True,
                )
            verdict = "passed" if process.wait(max(seconds, 0)) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            verdict = "OUT OF TIME"
        except FileNotFoundError:
            verdict = "NOT INSTALLED"
        self.stages.append((title, verdict, time.monotonic() - start, log.read_text()[-20_000:]))
        print(f"{title}: {verdict}", flush=True)
        self.write()

    def write(self):
        lines = ["# GPU check", "", "| stage | result | seconds |", "| --- | --- | --- |"]
        lines += [
            f"| {title} | {verdict} | {took:.0f} |" for title, verdict, took, _ in self.stages
        ]
        for title, _, _, output in self.stages:
            lines += ["", f"## {title}", "", "```", output.strip(), "```"]
        (self.folder / "report.md").write_text("\n".join(lines) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-report", help="a folder")
    parser.add_argument("--rehearse", action="store_true", help="use the CPU in the GPU's place")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no GPU; --rehearse runs the stages without one")
    device, backend = ("cpu", "portable") if options.rehearse else ("cuda", "cuda")
    card = (9, 0) if options.rehearse else torch.cuda.get_device_capability()

    tools = WORK / "tools"
    shutil.rmtree(tools, ignore_errors=True)
    tools.mkdir(parents=True)
    os.environ.update(
        PYTHONPATH=os.pathsep.join(map(str, (ROOT, tools))),
        PATH=os.pathsep.join(
            map(
                str,
                (
                    tools / "cmake/data/bin",
                    tools / "bin",
                    os.environ["PATH"],
                    "/usr/local/cuda/bin",
                ),
            )
        ),
        TORCH_CUDA_ARCH_LIST="{}.{}".format(*card),
        BN_EXT_CUDA="1",
        TQDM_DISABLE="1",
    )
    report, python = Report(options.report.resolve()), sys.executable
    source = ["--no-index", "--find-links", WHEELS] if WHEELS.exists() else []
    report.run(
        "tools",
        60,
        python,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--target",
        tools,
        *source,
        "-r",
        REQUIREMENTS,
    )
    settings = [
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DPython_EXECUTABLE={python}",
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={ROOT / 'bn_ext'}",
    ]
    report.run(
        "configure",
        40,
        "cmake",
        "--fresh",
        "-G",
        "Ninja",
        "-S",
        "csrc",
        "-B",
        WORK / "native",
        *settings,
    )
    report.run("build", 150, "cmake", "--build", WORK / "native")
    report.run("self-check", 30, python, "-m", "bn_ext")

    pytest = [
        python,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "--show-capture=no",
        "--backends",
        backend,
    ]
    workers = [
        "-n",
        min(os.cpu_count(), 8),
        *(f"--ignore=tests/test_{name}.py" for name in SKIPPED_FILES),
    ]
    report.run("tests", 170, *pytest, *workers)
    benchmark = [python, "-m", "benchmarks", "--device", device, "--seconds", 0.02]
    for dtype in ("float32", "bfloat16"):
        report.run(
            f"benchmark, {dtype}",
            60,
            *benchmark,
            "--dtype",
            dtype,
            "--json",
            report.folder / f"{dtype}.json",
        )
    # Without the cache, each tensor is an allocation of its own, whose edges the tool can see.
    sanitizer = [
        "env",
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
        "compute-sanitizer",
        "--error-exitcode=1",
    ]
    for tool in () if options.rehearse else ("memcheck", "racecheck", "synccheck"):
        only_ours = ["--kernel-name", "kns=2bn4cuda"]
        report.run(
            tool,
            30,
            *sanitizer,
            "--tool",
            tool,
            *only_ours,
            *pytest,
            "tests/test_gpu.py",
            "-k",
            "sanitizer",
        )
    shapes = ["--shape", "small-mlp", "recommender", "conformer", "full-graph"]
    report.run(
        "benchmark beside torch.compile",
        120,
        *benchmark,
        "--compile",
        *shapes,
        "--json",
        report.folder / "compiled.json",
    )
    print(f"The report is {report.folder / 'report.md'}")
    return any(verdict != "passed" for _, verdict, _, _ in report.stages)


if __name__ == "__main__":
    sys.exit(main())
