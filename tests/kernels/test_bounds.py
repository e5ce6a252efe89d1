"""Offsets beyond 32 bits, the edges of a tensor's memory, and how much more a call takes."""

import ctypes
import mmap
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import bn_ext
from tests.support.parity import assert_identical, check_repeats_beyond_the_cache, step_bits
from tests.support.targets import on_kernels


@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((3, 40), (2**30 + 8, 1)),
        ((2, 3, 200), (200, 2**30 + 8, 1)),
        ((2, 40, 3), (40, 1, 2**30 + 8)),
    ],
)
def test_offsets_beyond_32_bits(target, shape, strides):
    dense, gradient = target.randn(2, *shape, dtype=torch.float16)
    # On the CPU, the pages in between are never touched.
    spread = torch.empty_strided(shape, strides, dtype=dense.dtype, device=dense.device).copy_(
        dense
    )
    layer = bn_ext.BatchNorm1d(shape[1], device=target.device)
    with on_kernels(4):
        torch.testing.assert_close(
            step_bits(layer, spread, gradient), step_bits(layer, dense, gradient)
        )


def fenced(values, at_end):
    """A copy that touches a page which faults on any access."""
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    for start in (0, size + mmap.PAGESIZE):
        address = ctypes.c_void_p(memory.data_ptr() + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    first = mmap.PAGESIZE + (size - values.nbytes) * at_end
    inside = memory[first : first + values.nbytes].view(values.dtype)
    return inside.as_strided(values.shape, values.stride()).copy_(values)


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_nothing_is_read_outside_a_tensor(any_target, dtype, at_end):
    if any_target.device == "cuda":
        pytest.skip("compute-sanitizer checks this on a GPU")
    for shape in [(7, 5, 1), (301, 3, 1), (37, 19, 3), (3, 5, 131), (2, 37, 45)]:
        layer = bn_ext.BatchNorm1d(shape[1], activation="silu", dtype=dtype)
        for transposed in (False, True):
            operands = [torch.randn(shape, dtype=dtype) for _ in range(3)]
            operands[0] = operands[0].mT.contiguous().mT if transposed else operands[0]
            operands.append(torch.rand(shape[0], shape[2]) < 0.8)
            for count in (2, 4):
                found = [
                    step_bits(
                        layer, *each[:2], **dict(zip(("residual", "mask"), each[2:], strict=False))
                    )
                    for each in (
                        operands[:count],
                        [fenced(one, at_end) for one in operands[:count]],
                    )
                ]
                (assert_identical if any_target.is_cpu else torch.testing.assert_close)(*found)


MEASURE = """
import re, torch, bn_ext
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
torch.set_num_threads(2)
def step(shape, transposed):
    x, gradient = torch.randn(shape), torch.randn(shape)
    x = (x.mT.contiguous().mT if transposed else x).requires_grad_()
    layer = bn_ext.BatchNorm1d(shape[1])
    open("/proc/self/clear_refs", "w").write("5")
    before = peak()
    torch.autograd.grad(layer(x), [x, *layer.parameters()], gradient)
    return (peak() - before) / x.nbytes
step((1000, 256), False)
shapes = [(100_000, 256), (2000, 8192), (64, 256, 1600), (20_000, 300, 3)]
print(max(step(shape, transposed) for shape in shapes for transposed in (False, True)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the peak of a process")
def test_a_step_takes_little_more_than_its_output_and_gradient():
    inputs_worth = float(subprocess.check_output([sys.executable, "-c", MEASURE]))
    assert 1.9 < inputs_worth < 2.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "shape",
    [
        (512, 64),
        (512, 24),
        (512, 37),
        (16, 1101),
        (8, 4, 1024),
        (8, 4, 1001),
        (2, 256, 273),
        (64, 50, 49),
    ],
)
def test_an_output_too_large_for_the_cache(cpu, set_threads, shape, dtype):
    """It is written with other instructions. Repeats of a piece have that piece's results."""
    set_threads(2)
    piece, gradient = torch.randn(2, *shape).to(dtype)
    layer = bn_ext.BatchNorm1d(shape[1], activation="silu", dtype=dtype)
    check_repeats_beyond_the_cache(layer, piece, gradient)


# Others in the process may ask for huge pages too, so only the output's own mapping counts.
ADVISED = """
import re, torch, bn_ext
output = bn_ext.BatchNorm1d(256)(torch.randn(40_000, 256))
middle, maps = output[20_000].data_ptr(), open("/proc/self/smaps").read()
for start, end, flags in re.findall(r"^(\\w+)-(\\w+) .*?^VmFlags:(.*?)$", maps, re.M | re.S):
    if int(start, 16) <= middle < int(end, 16):
        print("hg" in flags.split())
"""


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages"
)
@pytest.mark.parametrize("setting", ["0", "1"])
def test_the_huge_page_advice_has_a_switch(setting):
    environment = os.environ | {"BN_EXT_HUGE_PAGES": setting}
    printed = subprocess.check_output([sys.executable, "-c", ADVISED], env=environment, text=True)
    assert printed.strip() == str(setting == "1")
