"""Frozen classes of the user's own, and what any frozen norm keeps for backward."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bn_ext
from bn_ext._convert import frozen
from tests.support.norms import Frozen
from tests.support.parity import check_step, fused_activations
from tests.support.saved import saved_bytes
from tests.support.targets import on_kernels


class WithAttribute(Frozen):
    """As in detectron2: it casts to the input's dtype, and has another way without gradients."""

    def __init__(self, channels):
        super().__init__(channels)
        self.eps = 2e-5

    def forward(self, x):
        if not x.requires_grad:
            tensors = self.running_mean, self.running_var, self.weight, self.bias
            return F.batch_norm(x, *tensors, eps=self.eps)
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        shift = self.bias - self.running_mean * scale
        return x * scale.view(1, -1, 1, 1).to(x.dtype) + shift.view(1, -1, 1, 1).to(x.dtype)


class WithoutEps(Frozen):
    def forward(self, x):
        scale = (self.weight * self.running_var.rsqrt())[:, None]
        return (x - self.running_mean[:, None]) * scale + self.bias[:, None]


def declared(kind):
    """A declared copy of the class that does not derive from `Frozen`."""

    def initialize(self, channels):
        vars(self).update(vars(kind(channels)))

    members = {"__init__": initialize, "forward": kind.forward}
    return bn_ext.declare_frozen(type(kind.__name__, (nn.Module,), members))


def step(model, input):
    input = input.clone().requires_grad_()
    output = model(input)
    return output, torch.autograd.grad(output.sin().sum(), input)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [(Frozen, (6, 4)), (declared(WithAttribute), (3, 4, 2, 5)), (declared(WithoutEps), (3, 4, 5))],
)
def test_a_declared_class_runs_on_the_kernels_with_its_own_eps(path, kind, shape):
    stock, input = kind(4).double().to(path.device), path.randn(shape, dtype=torch.float64)
    stock.running_var /= 1000
    ours = bn_ext.convert(copy.deepcopy(stock))
    with on_kernels(2):
        found = step(ours, input)
    torch.testing.assert_close(found, step(stock, input), rtol=1e-10, atol=1e-10)
    assert type(bn_ext.revert(ours)) is kind and vars(ours).keys() == vars(stock).keys()


def test_a_later_change_of_its_eps_counts():
    stock, input = declared(WithAttribute)(4), torch.randn(3, 4, 2, 5)
    ours = bn_ext.convert(copy.deepcopy(stock))
    ours.eps = stock.eps = 0.5
    with on_kernels(2):
        torch.testing.assert_close(step(ours, input), step(stock, input))


@pytest.mark.parametrize(
    ("kind", "shape", "dtype"),
    [(Frozen, (6, 4, 4), torch.float32), (declared(WithAttribute), (3, 4, 2, 5), torch.bfloat16)],
)
def test_input_that_was_not_examined_goes_to_its_own_forward(kind, shape, dtype):
    stock, input = nn.Sequential(kind(4), nn.ReLU()), torch.randn(shape, dtype=dtype)
    ours = bn_ext.convert(copy.deepcopy(stock), fuse_activation=True)
    torch.testing.assert_close(step(ours, input), step(stock, input), rtol=0, atol=0)


def updates(self, x):
    self.running_mean += 0.1
    return Frozen.forward(self, x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: Frozen.forward(self, x).relu(),
        lambda self, x: Frozen.forward(self, x) * (1.01 if self.training else 1),
        lambda self, x: (
            (x - self.running_mean) / (self.running_var.sqrt() + 1e-3) * self.weight + self.bias
        ),
        lambda self, x, y: x + y,
        updates,
    ],
)
def test_a_declared_class_that_is_no_plain_norm_stays_as_it_is(forward):
    kind = declared(type("Odd", (Frozen,), {"forward": forward}))
    norm = kind(4)
    before = copy.deepcopy(norm.state_dict())
    with pytest.warns(UserWarning, match="not a plain frozen batch norm"):
        assert type(bn_ext.convert(norm)) is kind
    torch.testing.assert_close(norm.state_dict(), before)


def test_a_pickle_opens_where_its_class_was_never_declared(monkeypatch):
    stock, input = Frozen(4), torch.randn(6, 4)
    stored = pickle.dumps(bn_ext.convert(copy.deepcopy(stock)))
    monkeypatch.setattr(frozen, "_declared", set())
    bn_ext._convert.classes.converted_class.cache_clear()
    with on_kernels(1):
        torch.testing.assert_close(pickle.loads(stored)(input), stock(input))


@pytest.mark.parametrize("way", ["convert", "backend"])
@pytest.mark.parametrize(
    "after", [nn.Identity(), nn.ReLU(), nn.ReLU(True), nn.LeakyReLU(0.1, True), nn.SiLU()], ids=str
)
def test_it_keeps_no_more_than_the_original_and_its_input_may_change(fresh_compiler, after, way):
    stock = nn.Sequential(Frozen(32), after, nn.Linear(32, 32))
    ours = bn_ext.convert(copy.deepcopy(stock), fuse_activation=True)
    ours = torch.compile(ours, backend="bn_ext") if way == "backend" else ours
    input = torch.randn(100, 32, requires_grad=True)

    def block(model, x):
        h = x * 2
        h += model(h)
        return h

    with on_kernels(2):
        found = step(lambda x: block(ours, x), input)
    torch.testing.assert_close(found, step(lambda x: block(stock, x), input))
    assert saved_bytes(lambda: block(ours, input)) <= saved_bytes(lambda: block(stock, input))


def test_the_backend_fuses_the_sum_and_the_relu(path, fresh_compiler):
    stock, input = Frozen(4).to(path.device), path.randn(6, 4)
    ours = bn_ext.convert(copy.deepcopy(stock))

    def block(norm):
        return lambda x: (x.sin() * x + norm(x)).relu()

    with on_kernels(2), fused_activations() as fused:
        found = step(torch.compile(block(ours), backend="bn_ext", fullgraph=True), input)
    torch.testing.assert_close(found, step(block(stock), input))
    assert fused == ["relu"]


@pytest.mark.parametrize("activation", [None, "relu", "silu", "relu_first"])
@pytest.mark.parametrize(
    "extras", [{}, {"residual": True}, {"mask": torch.arange(45).view(5, 9) % 4 > 0}]
)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_gradients_without_trainable_parameters(target, activation, extras, layout):
    check_step(
        target,
        (5, 7, 9),
        training=False,
        affine=False,
        activation=activation,
        layout=layout,
        **extras,
    )


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("trains_bias", [False, True])
def test_higher_derivatives_with_a_frozen_weight(path, activation, trains_bias):
    input, residual = path.randn(2, 6, 3, dtype=torch.float64).requires_grad_()
    weight, bias, mean, var = path.randn(4, 3, dtype=torch.float64)

    def function(x, residual, bias):
        return bn_ext.batch_norm(
            x, mean, var.exp(), weight, bias, activation=activation, residual=residual
        )

    operands = input, residual, bias.clone().requires_grad_(trains_bias)
    assert torch.autograd.gradcheck(function, operands, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, operands)
