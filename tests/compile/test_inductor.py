"""The code that Inductor generates around the CPU kernels."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from bn_ext._graph.inductor import extension
from torch import nn
from torch._inductor.utils import run_and_get_code

import bn_ext
from tests.support.parity import assert_same_gradients, assert_same_state, twins
from tests.support.targets import on_kernels

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def generated(model, input, **options):
    """Checks a compiled step against stock's eager one. Returns the code of both directions."""
    ours, stock = twins(model, input)
    gradient = torch.randn_like(stock.eval()(input))
    given = gradient.clone()

    def step(run):
        leaf = input.clone().requires_grad_()
        output = run(leaf)
        output.backward(given)
        return output, output.stride(), leaf.grad

    with on_kernels():
        found, sources = run_and_get_code(step, torch.compile(ours, fullgraph=True, **options))
    assert torch.equal(given, gradient)
    torch.testing.assert_close(found, step(stock.train()), rtol=1e-4, atol=1e-4)
    assert_same_state(ours, stock)
    assert_same_gradients(ours, stock)
    return [re.sub(r"#.*", "", source[source.index("def call(") :]) for source in sources]


def overwrites_its_gradient(source):
    """For each backward call in turn."""
    calls = re.findall(
        r"module\.backward_into\(.*, (\w+|\w+\(.*\)), (\w+), \w+, \w+, \w+, None\)", source
    )
    return [grad_output == grad_input for grad_output, grad_input in calls]


def dense(width):
    return nn.Linear(width, width, bias=False)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_kernels_are_called_directly_and_reuse_a_spent_gradient(dynamic):
    model = nn.Sequential(nn.BatchNorm1d(6), nn.ReLU(), dense(6), nn.BatchNorm1d(6), nn.SiLU())
    forward, backward = generated(model, torch.randn(20, 6), dynamic=dynamic)
    assert forward.count("module.forward_into(") == 2
    assert not re.search(r"torch\.ops|cpp_fused", forward + backward)
    # The first gradient is the caller's.
    assert overwrites_its_gradient(backward) == [False, True]


class Skipped(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def test_a_gradient_that_is_still_needed_is_kept():
    model = nn.Sequential(Skipped(dense(6), nn.BatchNorm1d(6)), dense(6))
    _, backward = generated(model, torch.randn(20, 6))
    assert overwrites_its_gradient(backward) == [False]


class OverTokens(nn.Sequential):
    def forward(self, x):
        return super().forward(x.mT).mT


def test_a_gradient_in_another_layout_is_kept():
    model = nn.Sequential(nn.BatchNorm1d(7), OverTokens(dense(7)))
    _, backward = generated(model, torch.randn(4, 7, 9))
    assert overwrites_its_gradient(backward) == [False]


def test_convolutions_stay_channels_last_across_the_norms():
    layers = [nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.Hardtanh()]
    model = nn.Sequential(*layers, nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8))
    forward, _ = generated(model, torch.randn(3, 8, 5, 7))
    strides = re.findall(r"empty_strided_cpu\(\(3, 8, 5, 7\), (\([\d, ]+\))", forward)
    assert set(strides) == {"(280, 1, 56, 8)"}


class Sideways(nn.Sequential):
    def forward(self, x):
        return super().forward(x.transpose(2, 3)).transpose(2, 3)


def test_positions_that_no_one_stride_walks():
    convolutions = [nn.Conv2d(8, 8, 1, bias=False) for _ in range(2)]
    model = nn.Sequential(convolutions[0], Sideways(nn.BatchNorm2d(8)), convolutions[1])
    generated(model, torch.randn(3, 8, 5, 7))


def test_frozen_inference_is_folded_as_stock_is():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    input = torch.randn(3, 8, 5, 7)
    with torch.no_grad(), torch.autocast("cpu"), torch._inductor.config.patch(freezing=True):
        ours, stock = (torch.compile(each)(input) for each in twins(model, input))
    assert torch.equal(ours, stock)


def test_a_cpp_wrapper_calls_the_operators():
    ours, stock = twins(nn.Sequential(nn.BatchNorm1d(6), nn.ReLU()), input := torch.randn(20, 6))
    with on_kernels(2):
        torch.compile(ours, options={"cpp_wrapper": True})(input).square().sum().backward()
    stock(input).square().sum().backward()
    assert_same_state(ours, stock)
    assert_same_gradients(ours, stock)


SCRIPT = """
import torch, bn_ext
from torch._dynamo.utils import counters
layer = bn_ext.BatchNorm1d(6)
torch.compile(layer)(torch.randn(20, 6)).sum().backward()
assert layer.num_batches_tracked == 1 and (layer.bias.grad == 20).all()
print(counters["aot_autograd"]["autograd_cache_hit"] > 0)
"""


def test_cached_code_serves_a_later_process_but_not_another_release(tmp_path):
    package = shutil.copytree(Path(bn_ext.__file__).parent, tmp_path / "bn_ext")

    def hits_the_cache():
        return subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, text=True)

    hits_the_cache()
    assert hits_the_cache() == "True\n"
    with (package / "layers.py").open("a") as source:
        source.write(f"# {os.urandom(8).hex()}\n")
    assert hits_the_cache() == "False\n"


def test_an_untested_torch_folds_but_makes_no_direct_call(monkeypatch):
    monkeypatch.setattr(extension, "MAY_CALL_DIRECTLY", False)
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1))
    with torch._inductor.config.patch(force_disable_caches=True):
        forward, _ = generated(model, torch.randn(3, 4, 9, 9))
    assert "forward_into" not in forward
    assert re.search(r"torch\.ops\.bn_ext\.train_forward.*'relu'", forward)
    assert "untested" in extension.describe()
