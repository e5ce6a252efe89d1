"""`python -m benchmarks`, on the smallest input of each suite. No test judges a speed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import chart
from benchmarks.__main__ import main
from benchmarks.suites import sweep

ROOT = Path(__file__).parents[2]


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.fixture
def benchmark(tmp_path, monkeypatch):
    """Runs it in this process, and returns its JSON."""

    def run(*arguments):
        file = tmp_path / "results.json"
        monkeypatch.setattr(sys, "argv", ["", *arguments, "--seconds", "0", "--json", str(file)])
        main()
        return json.loads(file.read_text())

    yield run
    torch.set_flush_denormal(False)


def test_the_benchmark_writes_a_table_and_json(tmp_path):
    file = tmp_path / "results.json"
    shapes = ["textbook", "3x4x50:transposed", "2x8x3x3:transposed"]
    options = ["--shape", *shapes, "--dtype", "bfloat16", "--threads", 1]
    ended = python("-m", "benchmarks", *options, "--seconds", 0, "--json", file)
    assert ended.returncode == 0, ended.stderr
    results = json.loads(file.read_text())
    found = [row["shape"] for row in results["rows"]]
    assert found == ["20x5", "3x4x50 transposed", "2x8x3x3 transposed"]
    assert results["run"]["threads"] == 1 and "| geometric mean" in ended.stdout


def test_importing_it_needs_no_other_library():
    script = (
        "import sys, benchmarks.__main__\n"
        "libraries = {'matplotlib', 'timm', 'torch_geometric', 'torchvision', 'transformers'}\n"
        "assert not libraries & sys.modules.keys()"
    )
    ended = python("-c", script)
    assert ended.returncode == 0, ended.stderr


@pytest.mark.parametrize(
    ("suite", "network", "column"),
    [
        ("memory", "small MLP", "convert held / stock"),
        ("dropout", "narrow graph MLP", "save_memory held / stock"),
    ],
)
def test_the_suites_with_a_chart(benchmark, tmp_path, suite, network, column):
    results = benchmark(suite, "--networks", network)
    (row,) = results["rows"]
    assert 0.1 < row[column] < 0.8
    chart.draw(results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").stat().st_size > 10_000


def test_models_and_frozen(benchmark):
    (row,) = benchmark("frozen", "--networks", "small MLP")["rows"]
    assert {"convert x", "backend x", "no norms x"} < row.keys()
    assert row["no norms peak / stock"] < 1


def test_fold(benchmark):
    rows = benchmark("fold", "--networks", "small dropout MLP")["rows"]
    found = [(row["batch"], row["norms"], row["left by fold"]) for row in rows]
    assert found == [(1, 4, 0), (4096, 4, 0)]


def test_a_loss_in_the_sweep_fails_the_run(benchmark, monkeypatch, capsys):
    def in_this_process(settings):
        yield sweep.compare(settings.workloads[0], settings)

    monkeypatch.setattr(sweep, "run", in_this_process)
    monkeypatch.setattr(sweep, "_CAREFUL_SECONDS", 0)
    monkeypatch.setattr(sweep, "loses", lambda timings: False)
    (row,) = benchmark("sweep", "--shape", "8x4")["rows"]
    assert {"step x", "evaluation / doubling", "consumed x"} < row.keys()
    monkeypatch.setattr(sweep, "loses", lambda timings: True)
    with pytest.raises(SystemExit, match="8x4 loses to stock in: step"):
        benchmark("sweep", "--shape", "8x4")
    assert capsys.readouterr().out.count("| 8x4") == 2
