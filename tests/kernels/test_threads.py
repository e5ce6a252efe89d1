"""The CPU kernels on torch's threads, and under several of Python's."""

import concurrent.futures
import csv
import platform
import subprocess
import sys
import sysconfig

import pytest
import torch

import bn_ext
from bn_ext import _kernels
from bn_ext._spec.call import Call
from tests.support.layouts import LAYOUTS
from tests.support.parity import (
    assert_identical,
    check_repeats_beyond_the_cache,
    randomized,
    step_bits,
)
from tests.support.targets import on_kernels

SHAPES = [(4096, 400), (64, 5000), (70_000, 3), (300, 100, 3), (8, 37, 700), (2, 1, 200_000)]


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_thread_count_changes_no_bit(cpu, set_threads, shape, layout):
    input, gradient = (LAYOUTS[layout](torch.randn(shape) * 3 + 20) for _ in range(2))
    mask = torch.rand(shape[:1] + shape[2:]) < 0.8
    plain = randomized(bn_ext.BatchNorm1d(shape[1]))
    fused = bn_ext.BatchNorm1d(shape[1], activation="silu", ghost_batch_size=shape[0] // 3 + 2)
    found = []
    for threads in (1, 2, 3, 16):
        set_threads(threads)
        with on_kernels(4):
            found.append(
                step_bits(plain, input, gradient) + step_bits(fused, input, gradient, mask=mask)
            )
        assert_identical(found[-1], found[0])


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_thread_count_changes_no_bit_under_dropout(cpu, set_threads, shape, layout):
    input, gradient = (LAYOUTS[layout](torch.randn(shape)) for _ in range(2))
    call = Call(activation="relu", training=True, dropout=0.3, dropout_key=torch.tensor([5, 7]))
    arguments, needed = (input, None, None, None, call), (True, True, True, False)
    found = []
    for threads in (1, 3, 16):
        set_threads(threads)
        output, statistics = _kernels.module.forward(*arguments)
        gradients = _kernels.module.backward(
            *arguments, statistics, gradient, needed, input.dtype, None, False
        )
        found.append([output, statistics, *gradients[:3]])
        assert all(map(torch.equal, found[-1], found[0]))


@pytest.mark.parametrize("shape", [(2100, 2050), (700, 700, 9)])
def test_threads_share_the_wide_rows_of_an_evaluation(cpu, set_threads, shape):
    layer, input = randomized(bn_ext.BatchNorm1d(shape[1])).eval(), torch.randn(shape)
    found = []
    for threads in (1, 2, 5):
        set_threads(threads)
        with on_kernels(1), torch.no_grad():
            found.append(layer(input))
        assert found[-1].equal(found[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("shape", "training"), [((2, 3, 20_001), True), ((4, 100, 273), False)])
def test_threads_stream_long_runs_of_planes(cpu, set_threads, shape, training, dtype):
    """Repeats of a piece, which outgrow the cache, have that piece's results."""
    set_threads(2)
    piece, gradient = torch.randn(2, *shape).to(dtype)
    layer = randomized(bn_ext.BatchNorm1d(shape[1], activation="silu")).train(training)
    check_repeats_beyond_the_cache(layer, piece, gradient)


def test_calls_from_several_python_threads(path):
    shapes = [(20, 5), (300, 40), (6, 9, 200), (3000, 3)] + [(2000, 64)] * path.is_cpu
    jobs = [
        (randomized(bn_ext.BatchNorm1d(shape[1], device=path.device)), *path.randn(2, *shape))
        for shape in shapes
    ]
    expected = [step_bits(*job) for job in jobs]
    with concurrent.futures.ThreadPoolExecutor(4) as pool, on_kernels():
        found = list(pool.map(lambda job: step_bits(*job), jobs * 10))
    assert_identical(found, expected * 10)


def test_a_layer_may_be_changed_while_other_threads_call_it():
    layer, input = bn_ext.BatchNorm1d(8).eval(), torch.randn(4, 8)
    expected = layer(input)

    def call_and_change(_):
        layer.weight, layer.eps = torch.nn.Parameter(torch.ones(8)), float("1e-5")
        return layer(input)

    with concurrent.futures.ThreadPoolExecutor(4) as pool, on_kernels(5000):
        assert all(map(expected.equal, pool.map(call_and_change, range(5000))))


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs free threading")
def test_the_import_leaves_the_gil_off():
    program = "import sys, bn_ext; sys.exit(sys._is_gil_enabled())"
    subprocess.run([sys.executable, "-c", program], check=True)


def large_shapes(root):
    with (root / "benchmarks/workloads.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["size_class"] != "small"]
    yield from ((tuple(map(int, row["shape"].split("x"))), row["layout"]) for row in rows)
    for shape in [
        (8, 1, 1_000_000),
        (4_000_000, 1),
        (2, 2_000_000),
        (1, 3, 2_000_000),
        (33, 67, 2001),
    ]:
        yield from ((shape, layout) for layout in ("contiguous", "transposed"))


@pytest.mark.parametrize("threads", [2, 16, 64])
def test_the_work_divides_evenly(cpu, pytestconfig, threads):
    for shape, layout in large_shapes(pytestconfig.rootpath):
        output = torch.empty(shape)
        input = (
            output
            if layout == "contiguous"
            else torch.empty(shape[:1] + shape[:0:-1]).transpose(1, -1)
        )
        plan = _kernels.module.describe_plan(input, output, Call(training=True), threads)
        # A thread is only woken for enough work to repay it.
        assert plan["threads"] >= min(threads, input.numel() // 65536), shape
        busiest = -(-plan["tasks"] // plan["threads"]) / plan["tasks"] * input.numel()
        # Waiting for 64K elements takes about as long as starting the threads.
        assert busiest <= 1.2 * input.numel() / plan["threads"] + 65536, (shape, layout, plan)


@pytest.mark.skipif(
    platform.machine() != "x86_64", reason="only x86-64 has several instruction sets"
)
def test_wide_instructions_stay_in_their_own_namespaces():
    listing = subprocess.run(
        ["objdump", "--disassemble", "--demangle", "--no-show-raw-insn", _kernels.module.__file__],
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    functions = [each.partition("\n") for each in listing.split("\n\n")]
    wide = [
        (name, "%zmm" in body) for name, _, body in functions if "%ymm" in body or "%zmm" in body
    ]
    assert wide
    for name, needs_avx512 in wide:
        assert "avx512::" in name or ("avx2::" in name and not needs_avx512), name
