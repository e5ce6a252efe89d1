from pathlib import Path

import pytest
import torch

from bn_ext._graph import operators
from tests.support.targets import CARDS, INSTRUCTION_SETS, Target

# Each of these fixtures runs a test once on each of its targets.
FIXTURES = {
    # The parity suite.
    "target": (*INSTRUCTION_SETS, "sim-tiny", "sim-h100", "cuda"),
    # Tests of the Python side, for which one CPU path and one CUDA path are enough.
    "path": (INSTRUCTION_SETS[0], "sim-tiny", "cuda"),
    "any_target": (*INSTRUCTION_SETS, *CARDS, "cuda"),
    "cpu": INSTRUCTION_SETS,
    "best_cpu": INSTRUCTION_SETS[:1],
    "card": CARDS,
    "gpu": ("cuda",),
}


def pytest_addoption(parser):
    parser.addoption("--targets", help="run only the tests on these targets, such as avx2,cuda")
    parser.addoption("--simulator", default="build/simulator", help="the simulator's build folder")


def pytest_configure():
    # Parallel workers would starve each other. The tests of threading ask for more.
    torch.set_num_threads(1)
    # TF32 in the layers around ours would blur comparisons on a GPU.
    torch.backends.cudnn.allow_tf32 = False


def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("--targets"):
        wanted = set(chosen.split(","))
        items[:] = [item for item in items if wanted & _targets_of(item)]


def _targets_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return {value for name, value in parameters.items() if name in FIXTURES}


@pytest.fixture(scope="session")
def simulator_folder(pytestconfig):
    return Path(pytestconfig.rootpath, pytestconfig.getoption("--simulator"))


def _activated(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU, and torch sees none")
    with Target(request.param, request.getfixturevalue("simulator_folder")).activated() as target:
        yield target


# pytest finds fixtures among the module's names.
for _name, _targets in FIXTURES.items():
    globals()[_name] = pytest.fixture(_activated, name=_name, params=_targets)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def kernels_at_any_size(monkeypatch):
    """Has the compiler use the kernels for every norm, as it does for a large one on the CPU."""
    monkeypatch.setattr(operators, "_compiler_does_better", lambda *_: False)
    # Its caches on disk must not mix these graphs with the usual ones.
    with torch.compiler.config.patch(cache_key_tag="kernels at any size"):
        yield
