"""Builds for the card present, then tests, sanitizes and times the kernels.

It uses the torch of the Python that runs it. With the wheels of `make gpu-wheels` in wheelhouse/,
it needs no network. The results are report.md and results.json, to which later commands add.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parent.parent
WHEELS, WORK = ROOT / "wheelhouse", ROOT / "build/gpu-check"
TOOLS = WORK / "tools"
# With the time to start and to stop a job, a command then ends within ten minutes.
LIMIT_SECONDS = 560
# What an interrupted job gets to print its findings.
GRACE_SECONDS = 15
KEPT_CHARACTERS = 20_000

# The kernels' own tests, the most telling first.
FIRST_TESTS = ["tests/cuda/test_gpu.py", "tests/kernels/test_parity.py"]
# These need packages beyond the group `gpu`, and have no test for a GPU.
SKIPPED_TESTS = ["tests/benchmarks", "tests/libraries", "tests/package", "tests/tools"]
# Early, middle and late maps of a ResNet.
MAPS = ["64x56x56", "256x14x14", "2048x7x7"]

type Result = dict[str, Any]


@dataclasses.dataclass
class Job:
    title: str
    command: Sequence[object]
    package: str | None = None  # one that it needs beyond the group `gpu`
    has_figures: bool = False  # it takes `--json FILE`


class Step:
    """Jobs of a stage that run side by side, and the seconds that they should need."""

    def __init__(self, stage: str, seconds: float, *jobs: Job) -> None:
        self.stage, self.seconds, self.jobs = stage, seconds, jobs


def build_steps() -> Iterator[Step]:
    # An older pip has no --group.
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["gpu"]
    source = ["--no-index", "--find-links", WHEELS] if WHEELS.exists() else []
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", TOOLS]
    configure = [
        *("cmake", "--fresh", "-G", "Ninja", "-S", "csrc", "-B", WORK / "native"),
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={ROOT / 'bn_ext'}",
    ]
    # It lets torch.compile find our backend, as the Makefile does.
    register = [sys.executable, "-c", "import setuptools; setuptools.setup()", "egg_info"]
    yield Step("build", 30, Job("tools", [*install, *source, *needed]))
    yield Step("build", 20, Job("configure", configure), Job("entry point", register))
    yield Step("build", 200, Job("build", ["cmake", "--build", WORK / "native"]))


def checking_steps(on_gpu: bool) -> Iterator[Step]:
    # With -v each failure is named as it happens, and a test that hangs shows its stack.
    pytest = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--show-capture=no"]
    pytest += ["-o", "faulthandler_timeout=60", "--continue-on-collection-errors"]
    pytest += ["--targets", "cuda" if on_gpu else "portable"]
    parallel = [*pytest, "-n", min(os.cpu_count() or 1, 8)]
    self_check = Job("self-check", [sys.executable, "-m", "bn_ext"])
    yield Step("kernels", 90, self_check, Job("kernel tests", [*parallel, *FIRST_TESTS]))

    ignored = [f"--ignore={path}" for path in FIRST_TESTS + SKIPPED_TESTS]
    jobs = [Job("other tests", [*parallel, "tests", *ignored])]
    for tool in ("memcheck", "racecheck", "synccheck") if on_gpu else ():
        # Without the cache, each tensor is an allocation of its own, whose edges the tool can see.
        sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer"]
        sanitizer += ["--error-exitcode=1", "--tool", tool, "--kernel-name", "kns=2bn4cuda"]
        jobs.append(Job(tool, [*sanitizer, *pytest, FIRST_TESTS[0], "-k", "sanitizer"]))
    yield Step("suite", 130, *jobs)


def timing_steps(on_gpu: bool) -> Iterator[Step]:
    def timing(
        stage: str, seconds: int, title: str, suite: str, *options: str, package: str | None = None
    ) -> Step:
        command = [sys.executable, "-m", "benchmarks", suite, *options, "--seconds", 0.02]
        command += ["--device", "cuda" if on_gpu else "cpu"]
        return Step(stage, seconds, Job(title, command, package, has_figures=True))

    def maps(layout: str) -> list[str]:
        return ["--shape", *(f"{128 if on_gpu else 4}x{each}{layout}" for each in MAPS)]

    nchw, nhwc = maps(""), [*maps(":transposed"), "--dtype", "float16"]
    yield timing("layer", 35, "workloads, float32", "layer")
    yield timing("layer", 15, "float16 NHWC beside cuDNN", "layer", *nhwc)
    yield timing("layer", 15, "float32 NCHW beside cuDNN", "layer", *nchw)
    yield timing("layer", 35, "workloads, bfloat16", "layer", "--dtype", "bfloat16")
    yield timing("fusion", 15, "ReLU with a residual", "residual", *nhwc)
    if on_gpu:
        few = ["--shape", "recommender", "sparse-voxels", "full-graph"]
        yield timing("fusion", 15, "beside a long kernel", "overlap", *few)
    yield timing("fusion", 30, "beside Inductor", "layer", "--compile", "--shape", "recommender")
    yield timing("dropout", 150, "models with fused dropout", "dropout")
    for stage, seconds, title, *options in [
        ("resnet", 60, "ResNet-50, float16 NHWC", "--dtype", "float16"),
        ("resnet", 60, "ResNet-50, float32 NCHW"),
        ("inductor", 300, "ResNet-50 under Inductor", "--dtype", "float16", "--compile"),
    ]:
        yield timing(stage, seconds, title, "resnet", *options, package="torchvision")


def all_steps(on_gpu: bool) -> list[Step]:
    return [*build_steps(), *checking_steps(on_gpu), *timing_steps(on_gpu)]


def stop(process: subprocess.Popen[bytes]) -> None:
    """Interrupts the job, so that it prints what it has, and then kills what is left of it."""
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def shortened(output: str) -> str:
    """The end of the output without the tests that passed, and the failures before that."""
    output, passed = re.subn(r"^.*\bPASSED\b.*\n", "", output, flags=re.M)
    start, end = output[:-KEPT_CHARACTERS], output[-KEPT_CHARACTERS:]
    failures = re.findall(r"^.*\b(?:FAILED|ERROR)\b.*", start, flags=re.M)
    return "\n".join([f"{passed} tests passed."] * bool(passed) + failures + [end.strip()])


def run_job(job: Job, deadline: float) -> Result:
    if job.package and not importlib.util.find_spec(job.package):
        return {"verdict": "NOT INSTALLED", "output": f"This needs {job.package}."}
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        figures = Path(folder, "figures.json")
        command = [*job.command, *["--json", figures] * job.has_figures]
        try:
            process = subprocess.Popen(
                list(map(str, command)), cwd=ROOT, stdout=log, stderr=log, start_new_session=True
            )
        except FileNotFoundError as error:
            return {"verdict": "NOT INSTALLED", "output": str(error)}
        try:
            verdict = "passed" if process.wait(max(deadline - start, 0)) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            stop(process)
            verdict = "OUT OF TIME"
        output = shortened(Path(log.name).read_text(errors="replace"))
        result: Result = {"verdict": verdict, "seconds": time.monotonic() - start, "output": output}
        # A job may be stopped before it writes the file, or while it does.
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
            result["figures"] = json.loads(figures.read_text())
        return result


def write_results(folder: Path, results: dict[str, Result]) -> None:
    (folder / "results.json").write_text(json.dumps(results, indent=1))
    lines = ["# GPU check", "", "| stage | job | result | seconds |", "| --- | --- | --- | --- |"]
    for title, each in results.items():
        lines += [
            f"| {each['stage']} | {title} | {each['verdict']} | {each.get('seconds', 0):.0f} |"
        ]
    for title, each in results.items():
        lines += ["", f"## {title}", "", "```", each["output"], "```"] * bool(each["output"])
    (folder / "report.md").write_text("\n".join(lines) + "\n")


def run_steps(steps: Sequence[Step], folder: Path, limit: float) -> bool:
    """Returns whether all ran and passed. A job that hangs cannot take the time of later ones.

    A step may use what earlier ones left over. Steps that need less than `limit` share the rest,
    and of steps that need more, those that no longer fit are left for another command.
    """
    # A command started in the background ignores interrupts, and its jobs would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    earlier = folder / "results.json"
    is_new_build = any(step.stage == "build" for step in steps)
    results = json.loads(earlier.read_text()) if earlier.exists() and not is_new_build else {}
    jobs = {job.title: step.stage for step in steps for job in step.jobs}
    for title, stage in jobs.items():
        results[title] = {"stage": stage, "verdict": "NOT RUN", "output": ""}
    write_results(folder, results)

    stretch = max(limit / sum(step.seconds for step in steps), 1)
    deadline = time.monotonic()
    end = deadline + limit
    for step in steps:
        if stretch == 1 and step is not steps[0] and time.monotonic() + step.seconds > end:
            break
        deadline = min(max(deadline, time.monotonic()) + step.seconds * stretch, end)
        with ThreadPoolExecutor(len(step.jobs)) as pool:
            outcomes = {job.title: pool.submit(run_job, job, deadline) for job in step.jobs}
        for title, outcome in outcomes.items():
            results[title] |= outcome.result()
            print(f"{title}: {results[title]['verdict']}", flush=True)
        write_results(folder, results)
    left = {stage: None for title, stage in jobs.items() if results[title]["verdict"] == "NOT RUN"}
    if left:
        print(f'The time is up. Go on with: make gpu-check ARGS="{" ".join(left)}"')
    return all(results[title]["verdict"] == "passed" for title in jobs)


def main() -> bool:
    names = list(dict.fromkeys(step.stage for step in all_steps(True)))
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", help=f"some of {', '.join(names)}; by default all")
    add("--report", type=Path, default=ROOT / "gpu-report", help="a folder")
    add("--limit", type=float, default=LIMIT_SECONDS, help="the seconds that this command has")
    add("--rehearse", action="store_true", help="use the CPU in the GPU's place")
    options = parser.parse_args()
    if unknown := [stage for stage in options.stages if stage not in names]:
        parser.error(f"the stages are {', '.join(names)}, not {unknown[0]}")
    on_gpu = not options.rehearse
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --rehearse runs the stages without one")
    card = torch.cuda.get_device_capability() if on_gpu else (9, 0)

    path = TOOLS / "cmake/data/bin", TOOLS / "bin", os.environ["PATH"], "/usr/local/cuda/bin"
    os.environ.update(
        PYTHONPATH=os.pathsep.join(map(str, (ROOT, TOOLS))),
        PYTHONUNBUFFERED="1",
        PATH=os.pathsep.join(map(str, path)),
        TORCH_CUDA_ARCH_LIST="{}.{}".format(*card),
        BN_EXT_CUDA="1",
        TQDM_DISABLE="1",
    )
    folder = options.report.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    steps = [step for step in all_steps(on_gpu) if step.stage in (options.stages or names)]
    passed = run_steps(steps, folder, options.limit)
    print(f"The report is {folder / 'report.md'}")
    return not passed


if __name__ == "__main__":
    sys.exit(main())
