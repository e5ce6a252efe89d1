"""Importing, and the self-check."""

import ast
import doctest
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import bn_ext
from bn_ext._kernels.connection import connect
from tests.support.targets import REAL_MODULE

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd=ROOT, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )


def test_the_self_check():
    ended = python("-m", "bn_ext", BN_EXT_CPU="portable")
    assert ended.returncode == 0, ended.stderr
    for fact in (
        torch.__version__,
        "CPU kernels: portable",
        "CUDA kernels",
        "cpu: passed (kernels",
    ):
        assert fact in ended.stdout


def test_an_unknown_instruction_set_is_an_error():
    assert (
        "BN_EXT_CPU: 'mmx' is not among" in python("-c", "import bn_ext", BN_EXT_CPU="mmx").stderr
    )


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "source checkout"), (b"junk", "does not load")]
)
def test_a_missing_or_broken_native_module_is_an_error(tmp_path, content, cause):
    copied = tmp_path / "bn_ext"
    shutil.copytree(Path(bn_ext.__file__).parent, copied, ignore=shutil.ignore_patterns("*.so"))
    if content:
        (copied / Path(REAL_MODULE.__file__).name).write_bytes(content)
    last_line = python("-c", "import bn_ext", cwd=tmp_path).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: bn_ext's native module") and cause in last_line


@pytest.mark.parametrize("name", ["call_fields", "activations"])
def test_a_native_module_from_other_sources_is_an_error(monkeypatch, name):
    monkeypatch.setattr(REAL_MODULE, name, getattr(REAL_MODULE, name)[::-1])
    with pytest.raises(ImportError, match=f"built from other sources: its {name}"):
        connect(REAL_MODULE)


def test_the_stub_lists_what_the_native_module_holds():
    stub = ast.parse(Path(bn_ext.__file__).with_name("_C.pyi").read_text()).body
    names = {
        getattr(each, "name", None) or each.target.id
        for each in stub
        if isinstance(each, ast.FunctionDef | ast.ClassDef | ast.AnnAssign)
    }
    public = [{name for name in each if name[0] != "_"} for each in (names, dir(REAL_MODULE))]
    assert public[0] == public[1]


@pytest.mark.parametrize("name", bn_ext.__all__)
def test_each_public_name_has_an_example_that_runs(name):
    scope = {"torch": torch, "nn": torch.nn, "bn_ext": bn_ext}
    example = doctest.DocTestParser().get_doctest(
        getattr(bn_ext, name).__doc__, scope, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert attempted and not failed
