from pathlib import Path

import pytest
import torch

from .backends import CARDS, INSTRUCTION_SETS, Backend

FIXTURES = {
    # The parity suite.
    "backend": (*INSTRUCTION_SETS, "sim-tiny", "sim-h100", "cuda"),
    # Tests of the Python side, for which one CPU path and one CUDA path are enough.
    "path": (INSTRUCTION_SETS[0], "sim-tiny", "cuda"),
    "any_backend": (*INSTRUCTION_SETS, *CARDS, "cuda"),
    "cpu": INSTRUCTION_SETS,
    "card": CARDS,
    "gpu": ("cuda",),
}


def pytest_addoption(parser):
    parser.addoption("--backends", help="run only the tests on these backends, such as avx2,cuda")
    parser.addoption("--simulator", default="build/simulator", help="the simulator's build folder")


def pytest_configure():
    # Parallel workers would starve each other. The tests of threading ask for more.
    torch.set_num_threads(1)
    # TF32 in the layers around ours would blur comparisons on a GPU.
    torch.backends.cudnn.allow_tf32 = False


def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("--backends"):
        wanted = set(chosen.split(","))
        items[:] = [item for item in items if wanted & _backends_of(item)]


def _backends_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return {value for name, value in parameters.items() if name in FIXTURES}


@pytest.fixture(scope="session")
def simulator_folder(pytestconfig):
    return Path(pytestconfig.rootpath, pytestconfig.getoption("--simulator"))


def _backend_fixture(name):
    @pytest.fixture(name=name, params=FIXTURES[name])
    def fixture(request, simulator_folder):
        if request.param == "cuda" and not torch.cuda.is_available():
            pytest.skip("needs a GPU, and torch sees none")
        with Backend(request.param, simulator_folder).activated() as backend:
            yield backend

    return fixture


globals().update({f"_{name}": _backend_fixture(name) for name in FIXTURES})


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
