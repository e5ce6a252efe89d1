"""What Inductor makes of a norm: its own code for a small one, and a call of the kernels else."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import bn_ext
from bn_ext._graph.operators import KERNEL_ELEMENTS
from tests.support.parity import assert_same_gradients, assert_same_state, check_step, twins
from tests.support.targets import on_kernels

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def generated(model, input, calls=None):
    """Checks a compiled step against stock's eager one. Returns the code of both directions."""
    ours, stock = twins(model, input)
    gradient = torch.randn_like(stock.eval()(input)) / len(input)
    given = gradient.clone()

    def step(run):
        leaf = input.clone().requires_grad_()
        output = run(leaf)
        output.backward(given)
        return output, output.stride(), leaf.grad

    with on_kernels(calls):
        found, sources = run_and_get_code(step, torch.compile(ours, fullgraph=True))
    assert torch.equal(given, gradient)
    torch.testing.assert_close(found, step(stock.train()), rtol=1e-4, atol=1e-4)
    assert_same_state(ours, stock)
    assert_same_gradients(ours, stock)
    return [re.sub(r"#.*", "", source[source.index("def call(") :]) for source in sources]


def test_a_small_norm_is_inductors_own_code():
    layers = nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 6), nn.BatchNorm1d(6, momentum=None)
    assert "bn_ext" not in "".join(generated(nn.Sequential(*layers), torch.randn(20, 6), calls=0))


def test_a_large_norm_calls_the_kernels_with_its_activation():
    model, input = (
        nn.Sequential(nn.BatchNorm1d(64), nn.SiLU()),
        torch.randn(KERNEL_ELEMENTS // 64, 64),
    )
    forward, _ = generated(model, input, calls=2)
    assert re.search(r"torch\.ops\.bn_ext\.train_forward.*'silu'", forward)


def traced(layer):
    """The operators that Inductor gets, without the seconds that generating code takes."""
    return torch.compile(layer, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((9, 7), {"momentum": None, "affine": False}),
        ((5, 7, 30), {"layout": "transposed", "activation": "relu_first"}),
        ((4, 6, 5, 3), {"layout": "transposed", "dtypes": "bfloat16-mixed"}),
        ((5, 9, 7), {"channel_dim": -1, "residual": True, "activation": "silu", "bias": False}),
        ((9, 7), {"dtypes": "float16", "track_running_stats": False}),
    ],
)
def test_a_small_norm_keeps_the_promises(shape, options):
    with on_kernels(0):
        check_step(torch.empty(0), shape, run=traced, kernels=False, **options)


def test_a_small_norm_is_accurate_far_from_zero():
    with on_kernels(0):
        input = torch.randn(2000, 4) + 1e4
        check_step(input, input, run=torch.compile, kernels=False, momentum=1.0)


def test_a_small_norm_keeps_its_statistics_finite():
    layer, input = bn_ext.BatchNorm1d(3), torch.randn(9, 3)
    input[4, 0], input[0, 1] = float("inf"), float("nan")
    with on_kernels(0):
        output = traced(layer)(input)
    assert output[:, :2].isnan().all() and output[:, 2].isfinite().all()
    assert layer.running_var[:2].eq(1).all() and layer.running_var[2] != 1


@pytest.mark.parametrize("where", ["inside", "reentrant", "non-reentrant"])
def test_a_small_norm_updates_once_under_a_checkpoint(where):
    ours, stock = twins(nn.Sequential(nn.BatchNorm1d(6), nn.Tanh()), torch.empty(0))
    inner = ours if where == "inside" else traced(ours)

    def run(x):
        return checkpoint(inner, x, use_reentrant=where == "reentrant")

    for input in torch.randn(3, 20, 6) + 5:
        with on_kernels(0):
            (traced(run) if where == "inside" else run)(
                input.requires_grad_()
            ).square().sum().backward()
        stock(input).square().sum().backward()
    assert_same_state(ours, stock)
    assert_same_gradients(ours, stock)


def test_efficient_conv_bn_eval_folds_it_as_stock():
    input, folds = torch.randn(3, 8, 5, 7), []
    for model in twins(nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)).eval(), input):
        counters.clear()
        options = {"efficient_conv_bn_eval_fx_passes": True, "force_disable_caches": True}
        torch.testing.assert_close(torch.compile(model, options=options)(input), model(input))
        folds.append(counters["inductor"]["efficient_conv_bn_eval"])
    assert folds == [1, 1]


def test_convolutions_stay_channels_last_across_the_kernels(kernels_at_any_size):
    layers = [nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8))
    forward, _ = generated(model, torch.randn(3, 8, 5, 7))
    strides = re.findall(r"empty_strided_cpu\(\(3, 8, 5, 7\), (\([\d, ]+\))", forward)
    assert set(strides) == {"(280, 1, 56, 8)"}


class Sideways(nn.Sequential):
    def forward(self, x):
        return super().forward(x.transpose(2, 3)).transpose(2, 3)


def test_positions_that_no_one_stride_walks(kernels_at_any_size):
    convolutions = [nn.Conv2d(8, 8, 1, bias=False) for _ in range(2)]
    model = nn.Sequential(convolutions[0], Sideways(nn.BatchNorm2d(8)), convolutions[1])
    generated(model, torch.randn(3, 8, 5, 7))


def test_frozen_inference_is_folded_as_stock_is():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    input = torch.randn(3, 8, 5, 7)
    with torch.no_grad(), torch.autocast("cpu"), torch._inductor.config.patch(freezing=True):
        ours, stock = (torch.compile(each)(input) for each in twins(model, input))
    assert torch.equal(ours, stock)


def test_a_cpp_wrapper_calls_the_operators(kernels_at_any_size):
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
