"""A later torch may drop any of the private names that we use."""

import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest
from bn_ext._graph.inductor import extension

from bn_ext._torch import names
from tests.support import without_a_name

# Each child imports bn_ext anew, and finds torch imported already.
CHILDREN = multiprocessing.get_context("forkserver")
CHILDREN.set_forkserver_preload(["torch", "torch._dynamo", "torch._inductor.compile_fx"])


def in_a_child(function, *arguments):
    with CHILDREN.Pool(1) as pool:
        pool.apply(function, arguments)


def test_this_torch_has_them_all():
    assert names.USED and extension.missing_names() == []


@pytest.mark.parametrize("name", names.USED)
def test_without_one_the_results_are_right(name):
    in_a_child(without_a_name.check_layers, [name])


def test_without_any_the_results_are_right():
    in_a_child(without_a_name.check_layers, names.USED, ["aot_eager", "bn_ext"])


@pytest.mark.parametrize("name", extension.NEEDED)
def test_without_one_of_inductors_it_is_not_extended(name):
    in_a_child(without_a_name.check_extension, name)


def test_the_self_check_names_what_is_missing():
    program = (
        "import runpy, torch._inductor.ir; "
        "del torch._C._is_alias_of, torch._inductor.ir.InputsKernel; "
        "runpy.run_module('bn_ext', run_name='__main__')"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], text=True
    )
    lines = dict(line.split(": ", 1) for line in printed.splitlines() if ": " in line)
    assert lines["torch's private names"].endswith("lacks torch._C._is_alias_of")
    assert lines["folding under Inductor"].startswith("off")
    assert lines["folding under Inductor"].endswith("torch._inductor.ir.InputsKernel")
    assert lines["self-check on cpu"].startswith("passed (without the kernels")
