"""`torch.compile(model, backend="bn_ext")`. test_fusion.py has what it fuses."""

import copy
import functools
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import bn_ext
from tests.support.parity import (
    assert_same_gradients,
    assert_same_state,
    fused_activations,
    randomized,
    twins,
)
from tests.support.targets import on_kernels

pytestmark = pytest.mark.usefixtures("fresh_compiler")


class Block(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.first, self.second = (nn.Linear(6, 6, bias=False) for _ in range(2))
        self.bn1, self.bn2 = (nn.BatchNorm1d(6, **options) for _ in range(2))
        self.relu, self.dropout = nn.ReLU(inplace=True), nn.Dropout(0.3)

    def forward(self, x):
        identity = x.sin() * x
        out = self.dropout(self.relu(self.bn1(self.first(x))))
        out = self.bn2(self.second(out))
        out += identity
        return self.relu(out)


@pytest.fixture(params=["converted", "unconverted"])
def models(request, path):
    def make(**options):
        stock = randomized(Block(**options)).to(path.device)
        ours = copy.deepcopy(stock)
        return bn_ext.convert(ours) if request.param == "converted" else ours, stock

    return make


def assert_same_step(compiled, ours, stock, input, calls=4):
    outputs = []
    with on_kernels(calls):
        for model in (compiled, stock):
            torch.manual_seed(1)
            outputs.append(model(input))
            outputs[-1].square().mean().backward()
    torch.testing.assert_close(*outputs)
    assert_same_gradients(ours, stock)
    assert_same_state(ours, stock)


@pytest.mark.parametrize(
    "options", [{}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_one_graph_serves_every_batch_size(path, models, options):
    (ours, stock), counter = models(**options), CompileCounterWithBackend("bn_ext")
    classes = list(map(type, ours.modules()))
    compiled = torch.compile(ours, backend=counter, fullgraph=True, dynamic=True)
    frames = set()
    for rows in (20, 33, 100):
        with fused_activations() as fused:
            assert_same_step(compiled, ours, stock, path.randn(rows, 6))
        assert fused == ["relu", "relu"]
        frames.add(counter.frame_count)
    assert len(frames) == 1 and list(map(type, ours.modules())) == classes


def test_a_cumulative_average(path):
    """Stock's own layer breaks the graph with it."""
    ours, stock = twins(Block(momentum=None), path)
    compiled = torch.compile(ours, backend="bn_ext", fullgraph=True)
    for _ in range(3):
        assert_same_step(compiled, ours, stock, path.randn(20, 6))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_runs_on_the_kernels(path, models, mode):
    ours, stock = (each.eval() for each in models())
    input = path.randn(20, 6)
    with mode(), on_kernels(2):
        torch.testing.assert_close(torch.compile(ours, backend="bn_ext")(input), stock(input))


def test_autocast(path, models):
    ours, stock = (each.eval() for each in models())
    input = path.randn(20, 6).bfloat16()
    with torch.autocast(path.device, torch.bfloat16), on_kernels(4):
        output = torch.compile(ours, backend="bn_ext", fullgraph=True)(input)
        output.sum().backward()
        torch.testing.assert_close(output, stock(input), rtol=0.05, atol=0.05)


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": False}, {"use_reentrant": False, "context_fn": SELECTIVE}],
    ids=["plain", "selective"],
)
def test_a_checkpoint_recomputes_and_updates_once(path, models, options):
    ours, stock = models()
    compiled = torch.compile(
        lambda x: checkpoint(ours, x, **options), backend="bn_ext", fullgraph=True
    )
    for _ in range(2):
        assert_same_step(compiled, ours, stock, path.randn(20, 6), calls=6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.batch_norm(x, None, None, training=True, weight=w),
        lambda x, w: torch.batch_norm(x, w, None, None, None, True, 0.1, 1e-3, False),
    ],
)
def test_the_functions_go_to_the_kernels(path, function):
    input, weight = path.randn(20, 6), path.randn(6)
    with on_kernels(1):
        output = torch.compile(function, backend="bn_ext", fullgraph=True)(input, weight)
    torch.testing.assert_close(output, function(input, weight))


def test_it_adopts_norms_among_fake_tensors_of_either_kind():
    program = """
import torch, bn_ext
with bn_ext.explain() as explanation:
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.ReLU())
    torch.compile(model, backend="bn_ext")(torch.randn(9, 4)).sum().backward()
assert explanation.kernel_calls == 2
"""
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"CPP_FAKETENSOR": "1"}, check=True
    )
