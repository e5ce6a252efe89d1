"""What the two compilers fuse into a norm, and what they must leave alone."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.fx_passes.pre_grad import pre_grad_passes

import bn_ext
from bn_ext import _kernels
from bn_ext._spec.call import Call
from tests.support.parity import assert_same_gradients, assert_same_state, twins
from tests.support.targets import on_kernels

pytestmark = pytest.mark.usefixtures("fresh_compiler", "kernels_at_any_size")


def after_inductors_first_passes(graph, inputs):
    """Generating code as well would take seconds for each case."""
    return torch._dynamo.lookup_backend("aot_eager")(pre_grad_passes(graph, inputs), inputs)


@pytest.fixture(params=["inductor's passes", "backend", "backend, unconverted"])
def route(request):
    compiler = "bn_ext" if "backend" in request.param else after_inductors_first_passes
    return {"compiler": compiler, "converts": "unconverted" not in request.param}


def fused(model, path, monkeypatch, compiler, converts=True, training=True):
    """Checks `model(norm, x, other)` against stock. Returns what each kernel call took on."""
    norm = nn.BatchNorm1d(6).train(training)
    ours, stock = twins(norm, path)
    ours = ours if converts else bn_ext.revert(ours)
    with torch.no_grad():
        # Wide enough to pass ReLU6's upper bound.
        for layer in (ours, stock):
            layer.weight *= 5
    calls = []

    def spy(forward, input, weight, bias, residual, call, *rest):
        calls.append("+" * (residual is not None) + (Call(*call).activation or ""))
        return forward(input, weight, bias, residual, call, *rest)

    monkeypatch.setattr(_kernels.module, "forward", partial(spy, _kernels.module.forward))
    leaves, gradient = [path.randn(20, 6, requires_grad=True) for _ in range(2)], path.randn(20, 6)

    def step(function, layer):
        inputs = [leaf.detach().requires_grad_() for leaf in leaves]
        output = function(layer, inputs[0], inputs[1] * 1)
        (output * gradient).sum().backward()
        return output, output.stride(), [each.grad for each in inputs]

    with on_kernels():
        found = step(torch.compile(model, backend=compiler, fullgraph=True), ours)
    torch.testing.assert_close(found, step(model, stock), rtol=1e-4, atol=1e-4)
    assert_same_state(ours, stock)
    assert_same_gradients(ours, stock)
    return calls


ACTIVATIONS = {
    "ReLU": (nn.ReLU(), "relu"),
    "ReLU in place": (nn.ReLU(True), "relu"),
    "torch.relu": (torch.relu, "relu"),
    "method": (lambda y: y.relu_(), "relu"),
    "ReLU6": (nn.ReLU6(True), "relu6"),
    "F.relu6": (F.relu6, "relu6"),
    "LeakyReLU": (nn.LeakyReLU(0.3, True), "leaky_relu"),
    "default slope": (F.leaky_relu, "leaky_relu"),
    "named slope": (lambda y: F.leaky_relu(input=y, negative_slope=2), "leaky_relu"),
    "SiLU": (nn.SiLU(), "silu"),
    "GELU": (nn.GELU(), "gelu"),
    "Hardswish": (nn.Hardswish(True), "hardswish"),
    "ELU": (nn.ELU(), "elu"),
    "Mish": (nn.Mish(), "mish"),
    "scaled ELU": (nn.ELU(0.5), ""),
    "plain Hardtanh": (F.hardtanh, ""),
    "two": (nn.Sequential(nn.ReLU(), nn.SiLU()), "relu"),
    "approximate GELU": (nn.GELU("tanh"), ""),
    "Hardtanh": (nn.Hardtanh(0, 5), ""),
    "Tanh": (nn.Tanh(), ""),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(path, monkeypatch, route, name):
    activation, expected = ACTIVATIONS[name]
    assert fused(lambda norm, x, _: activation(norm(x)), path, monkeypatch, **route) == [expected]


def residual_block(norm, x, other):
    other = other * x
    y = norm(x)
    y += other
    return F.relu(y, inplace=True)


def projected_shortcut(norm, x, other):
    y = norm(x)
    y += norm(other)
    return y.relu()


def residual_changed_later(norm, x, other):
    return input_changed_later(norm, x, other * x)


def input_changed_later(norm, x, other):
    y = (norm(x) + other).relu()
    other.mul_(2)
    return y + other


def copy_of_a_changed_input(norm, x, other):
    copy = other.clone()
    return (norm(x * other.relu_()) + copy).relu()


def sum_that_others_see(norm, x, other):
    alias = other.view(20, 6)
    other += norm(x)
    return alias * 2


def output_used_twice(norm, x, _):
    y = norm(x)
    return y.relu() * y


def changed_in_between(norm, x, other):
    y = norm(x)
    other.mul_(2)
    return y + other


def operators_in_between(norm, x, other):
    y = norm(x)
    shortcut = (other * other).sin() * other.cos()
    y += shortcut
    return y.relu()


def statistics_read_in_between(norm, x, other):
    y = norm(x)
    shifted = other + norm.running_mean
    return (y + shifted).relu()


def activation_without_gradient(norm, x, other):
    y = norm(x)
    with torch.no_grad():
        y = y.relu()
    return y + norm(other).tanh()


MODELS = {
    "residual block": (residual_block, ["+relu"]),
    "projected shortcut": (projected_shortcut, ["", "+relu"]),
    "sum alone": (lambda norm, x, other: other + norm(x), ["+"]),
    "its own input": (lambda norm, x, other: F.silu(torch.add(x := x * other, norm(x))), ["+silu"]),
    "input changed later": (input_changed_later, ["+"]),
    "copy of a changed input": (copy_of_a_changed_input, ["+"]),
    "view of an input": (lambda norm, x, other: (other[:] + norm(x)).relu(), ["+"]),
    "residual changed later": (residual_changed_later, ["+relu"]),
    "sum after the activation": (lambda norm, x, other: norm(x).relu() + other, ["relu"]),
    "second sum": (lambda norm, x, other: (norm(x) + other + x).relu(), ["+"]),
    "sum that others see": (sum_that_others_see, [""]),
    "output used twice": (output_used_twice, [""]),
    "changed in between": (changed_in_between, ["+"]),
    "operators in between": (operators_in_between, ["+relu"]),
    "statistics read in between": (statistics_read_in_between, [""]),
    "idle dropout": (lambda norm, x, _: F.dropout(norm(x), 0.5, False).relu(), ["relu"]),
    "activation without gradient": (activation_without_gradient, ["", ""]),
    "scaled sum": (lambda norm, x, other: torch.add(norm(x), other, alpha=2), [""]),
    "broadcast sum": (lambda norm, x, other: other[0] + norm(x), [""]),
    "wider sum": (lambda norm, x, other: other.double() + norm(x), [""]),
    "transposed sum": (lambda norm, x, other: other.T.contiguous().T + norm(x), [""]),
    "ReLU before": (lambda norm, x, other: norm((x * other).relu_()), ["relu_first"]),
    "ReLU before and after": (lambda norm, x, other: norm((x * other).relu()).relu(), ["relu"]),
    "ReLU between": (lambda norm, x, _: norm(norm(x).relu()), ["relu", ""]),
    "ReLU of an input": (lambda norm, _, other: norm(other.relu_()) * other, [""]),
    "ReLU of a view": (lambda norm, x, other: norm((y := x * other)[:].relu_()) * y, [""]),
    "ReLU used twice": (lambda norm, x, other: norm(y := (x * other).relu()) * y, [""]),
    "ReLU that is seen later": (lambda norm, x, other: norm((y := x * other).relu_()) * y, [""]),
    "number": (lambda norm, x, _: norm(x) + 1, [""]),
}


@pytest.mark.parametrize("name", MODELS)
def test_sums_and_what_stands_in_the_way(path, monkeypatch, route, name):
    model, expected = MODELS[name]
    assert fused(model, path, monkeypatch, **route) == expected


@pytest.mark.parametrize(
    "name", [name for name in MODELS if re.search("residual|input|before", name)]
)
def test_through_all_of_inductor(path, monkeypatch, name):
    model, expected = MODELS[name]
    assert fused(model, path, monkeypatch, "inductor") == expected


@pytest.mark.parametrize(
    "name", [name for name in MODELS if re.search("residual|input|before", name)]
)
def test_in_evaluation(path, monkeypatch, name):
    model, expected = MODELS[name]
    assert fused(model, path, monkeypatch, "bn_ext", training=False) == expected


def test_the_caller_may_change_a_residual_that_it_gets_back(path):
    ours, stock = twins(nn.BatchNorm1d(6), path)
    input = path.randn(20, 6)

    def model(norm):
        skip = input.relu()
        return (norm(input) + skip).relu(), skip

    for output, skip in (torch.compile(model, fullgraph=True)(ours), model(stock)):
        (output * skip.add_(1)).sum().backward()
    assert_same_gradients(ours, stock)


def test_a_sum_fills_the_padding(path):
    layer, mask = bn_ext.BatchNorm1d(6, device=path.device), path.randn(20) > 0
    input, other = path.randn(2, 20, 6)

    def model():
        return (layer(input, mask=mask) + other).relu()

    compiled = torch.compile(model, backend=after_inductors_first_passes, fullgraph=True)
    torch.testing.assert_close(compiled(), model())
