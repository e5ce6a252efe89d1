"""The report counts machine code rightly, and so would notice a loop that is over budget."""

import pytest

from tools.cuda_report import breaches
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
