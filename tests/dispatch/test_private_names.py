"""A later torch may drop any of the private names that we use."""

import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bn_ext._graph import record
from bn_ext._torch import names
from tests.support import without_a_name

# Each child imports bn_ext anew, and finds torch imported already.
CHILDREN = multiprocessing.get_context("forkserver")
CHILDREN.set_forkserver_preload(["torch", "torch._dynamo", "torch._inductor.compile_fx"])


def in_a_child(function, *arguments):
    with CHILDREN.Pool(1) as pool:
        pool.apply(function, arguments)


# Inductor's names are looked up when the first norm is compiled.
record.can_record(torch.Tensor)
AT_IMPORT = [
    name for each in names.FEATURES if each is not names.INDUCTOR_FUSION for name in each.used
]


def test_this_torch_has_them_all():
    assert all(each.used and not each.missing for each in names.FEATURES)


@pytest.mark.parametrize("name", AT_IMPORT)
def test_without_one_the_results_are_right(name):
    in_a_child(without_a_name.check_layers, [name])


def test_without_any_the_results_are_right():
    in_a_child(without_a_name.check_layers, AT_IMPORT, ["aot_eager", "bn_ext"])


@pytest.mark.parametrize("name", names.INDUCTOR_FUSION.used)
def test_without_one_of_inductors_it_fuses_nothing(name):
    in_a_child(without_a_name.check_inductor, name)


def test_the_self_check_names_what_is_missing():
    program = "import runpy, torch; del torch._C._is_alias_of; "
    program += "runpy.run_module('bn_ext', run_name='__main__')"
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], text=True
    )
    lines = dict(line.split(": ", 1) for line in printed.splitlines() if ": " in line)
    assert "lacks torch._C._is_alias_of, so bn_ext fuses no" in lines["torch's private names"]
    assert lines["self-check on cpu"].startswith("passed (kernels")
