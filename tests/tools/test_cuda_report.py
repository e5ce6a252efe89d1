"""The report counts rightly, and so would notice a loop or a plan that is over budget."""

import math
import random

import pytest
import torch

from bn_ext import _kernels
from tests.support.targets import Target
from tools.cuda_report import Workload, breaches, launches_of, plan_breaches
from tools.machine_code import Kernel, parse_code

LOADS = [f"@P0 LDG.E.128 R{16 + 4 * i}, desc[UR4][R2.64]" for i in range(8)]
USE = "FADD R0, R17, R0"


def listing(*lines):
    return parse_code(
        "\n".join(f"  /*{16 * i:04x}*/  {line} ;  /* 0x0 */" for i, line in enumerate(lines))
    )


def kernel_of(code, registers=128, stack_bytes=0):
    return Kernel("float32", False, False, "lean, common", registers, stack_bytes, code)


def five_loops(body, **usage):
    """Like a forward kernel, with an outer loop around them."""
    lines = ["NOP"]
    for _ in range(5):
        lines += [*body, f"@P1 BRA {16 * len(lines):#x}"]
    return kernel_of(listing(*lines, "@P2 BRA 0x0", "EXIT"), **usage)


def test_a_loop_at_its_budget_passes():
    kernel = five_loops(LOADS + [USE] * 311)
    assert {(loop.instructions_an_access, loop.packs_in_flight) for loop in kernel.loops} == {
        (40, 8)
    }
    assert list(breaches(kernel)) == []


@pytest.mark.parametrize(
    ("kernel", "breach"),
    [
        (five_loops(LOADS + [USE] * 312), "a loop takes 40.1 instructions an access"),
        (five_loops([*LOADS[:2], USE, *LOADS[2:]]), "a loop has 56 KB in flight"),
        (five_loops([*LOADS, "I2F.U32.RP R1, R0"]), "a loop divides or switches"),
        (five_loops([*LOADS, "BRX R4 -0x10"]), "a loop divides or switches"),
        (five_loops([*LOADS, "STG.E [R2.64], R0"]), "a loop moves less than 16 bytes at once"),
        (five_loops(LOADS, stack_bytes=8), "it spills registers"),
        (five_loops(LOADS, registers=129), "it takes 129 registers"),
        (kernel_of(listing(*LOADS, "EXIT")), "0 loops were found"),
    ],
)
def test_each_budget_is_enforced(kernel, breach):
    assert set(breaches(kernel)) == {breach}


def test_double_instructions_follow_the_costlier_branch_and_no_subroutine():
    double = "DFMA R2, R2, R2, R2"
    branches = ["@P0 BRA 0x30", double, "BRA 0x50", double, "F2F.F32.F64 R0, R2"]
    code = listing(*branches, "CALL.REL.NOINC 0x80", double, "EXIT", double, "RET.REL.NODEC R4 0x0")
    assert kernel_of(code).double_instructions == 3


GOOD_PLAN = {"backward": False, "wave_strips": 17, "slabs": 7, "bytes_between_reads": 25 << 20}


@pytest.mark.parametrize(
    ("shape", "launches", "found"),
    [
        ((4096, 400), [GOOD_PLAN], []),
        ((4096, 400), [GOOD_PLAN] * 2, ["it takes 2 launches"]),
        ((4096, 400), [GOOD_PLAN | {"slabs": 6}], ["it uses 102 multiprocessors"]),
        ((1024, 400), [GOOD_PLAN | {"slabs": 6}], []),
        (
            (400_000, 64),
            [GOOD_PLAN | {"bytes_between_reads": 26 << 20}],
            ["it touches 26.0 MiB between two reads"],
        ),
        ((500_000, 64), [GOOD_PLAN | {"bytes_between_reads": 26 << 20}], []),
    ],
)
def test_each_count_of_a_plan_is_enforced(shape, launches, found):
    assert list(plan_breaches(Workload("", shape), torch.float32, launches)) == found


@pytest.fixture
def planner(simulator_folder):
    with Target("sim-h100", simulator_folder).activated():
        _kernels.module.host.runs_kernels = False
        yield


def test_the_bytes_between_two_reads_are_those_of_every_operand(planner):
    launches = launches_of(Workload("", (256, 8192)), torch.float32)
    assert [plan["bytes_between_reads"] for (plan,) in launches.values()] == [16 << 20, 24 << 20]


def test_random_shapes_meet_the_counts(planner):
    chance = random.Random(0)

    def size(low, high):
        return round(math.exp(chance.uniform(math.log(low), math.log(high))))

    for _ in range(60):
        channels = size(1, 500) * chance.choice([1, 16])
        positions = chance.choice([(), (size(2, 3000),), (size(2, 30), size(2, 30))])
        samples = max(size(1e6, 6e7) // (channels * math.prod(positions)), 2)
        layout = chance.choice(["contiguous", "transposed"])
        workload = Workload("", (samples, channels, *positions), layout)
        dtype = chance.choice([torch.float32, torch.bfloat16])
        for launches in launches_of(workload, dtype).values():
            assert list(plan_breaches(workload, dtype, launches)) == [], (workload, dtype)
