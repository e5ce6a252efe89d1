"""Where a test's calls run: an instruction set, a simulated card, or a real GPU."""

import contextlib
import dataclasses
import functools
import importlib.util
from pathlib import Path

import torch

import bn_ext
from bn_ext import _kernels
from bn_ext._kernels.connection import connect

REAL_MODULE = _kernels.module
INSTRUCTION_SETS = tuple(REAL_MODULE.instruction_sets())
CARDS = ("sim-tiny", "sim-t4", "sim-h100")


@functools.cache
def load_simulator(folder):
    found = list(Path(folder).glob("_C.*.so"))
    assert found, f"there is no simulator in {folder}: run `make simulator`"
    spec = importlib.util.spec_from_file_location("simulated._C", found[0])
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    connect(module)
    return module


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    simulator_folder: Path

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"

    @property
    def simulated(self):
        return self.name in CARDS

    @property
    def is_cpu(self):
        return self.name in INSTRUCTION_SETS

    @contextlib.contextmanager
    def activated(self):
        before = REAL_MODULE.instruction_set()
        if self.is_cpu:
            REAL_MODULE.use_instruction_set(self.name)
        elif self.simulated:
            _kernels.module = load_simulator(self.simulator_folder)
            self.pose()
        try:
            yield self
        finally:
            _kernels.module = REAL_MODULE
            REAL_MODULE.use_instruction_set(before)

    def pose(self, mishap="none", seed=1):
        module = _kernels.module
        module.pose_as(self.name.removeprefix("sim-"), getattr(module.Mishap, mishap))
        module.seed_schedule(seed)
        module.take_launches()

    def randn(self, *shape, **options):
        return torch.randn(*shape, device=self.device, **options)


@contextlib.contextmanager
def on_kernels(calls=None):
    """Fails unless the native kernels took every call in the block."""
    with bn_ext.explain() as explanation:
        yield
    assert explanation.fallbacks == []
    assert explanation.kernel_calls > 0 if calls is None else explanation.kernel_calls == calls
