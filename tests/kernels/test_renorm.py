"""Batch renormalization. tests/oracle.py has its formula."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import bn_ext
from tests.support.checkpoints import CHECKPOINTS
from tests.support.parity import (
    assert_identical,
    assert_same_gradients,
    assert_same_state,
    check_step,
    in_plain_torch,
    randomized,
    step_bits,
)
from tests.support.targets import on_kernels

SHAPES = [(6, 37), (3000, 40), (30, 5, 3), (4, 6, 150)]
EXTRAS = [
    {},
    {"activation": "silu", "residual": True},
    {"ghost_batch_size": 2, "momentum": 0.5},
    {"affine": False, "momentum": None},
    {"training": False},
]


@pytest.mark.parametrize("limits", [(3, 5), (1.2, 0.3), (float("inf"), float("inf"))], ids=str)
@pytest.mark.parametrize("dtypes", ["float32", "float64", "bfloat16-mixed"])
def test_against_the_formula(target, dtypes, limits):
    for shape in SHAPES:
        check_step(target, shape, dtypes, renorm=limits)


@pytest.mark.parametrize("route", [None, in_plain_torch], ids=["kernels", "plain"])
@pytest.mark.parametrize("extras", EXTRAS, ids=str)
def test_with_the_other_extras(path, extras, route):
    how = {"run": route, "kernels": route is None, "renorm": (1.5, 1)}
    check_step(path, (6, 5, 20), **how, **extras)
    check_step(path, (6, 5, 20), lengths=torch.tensor([20, 3, 0, 9, 1, 7]), **how, **extras)
    check_step(path, (1, 5), allow_single_element=True, **how, **extras)


def test_limits_of_one_and_zero_are_plain_batch_norm(target):
    plain, job = randomized(bn_ext.BatchNorm1d(37, device=target.device)), target.randn(2, 50, 37)
    layer = bn_ext.convert(copy.deepcopy(plain), renorm=(1, 0))
    with on_kernels(4):
        assert_identical(step_bits(layer, *job), step_bits(plain, *job))
    assert list(layer.state_dict()) == list(plain.state_dict())


def test_double_backward_treats_r_and_d_as_constants(path):
    layer = randomized(bn_ext.BatchNorm1d(4, renorm=(2, 1), ghost_batch_size=5)).to(path.device)
    input, found = path.randn(10, 4) * 2 + 1, []
    for route in (lambda layer: layer, in_plain_torch):
        own, x = copy.deepcopy(layer), input.clone().requires_grad_()
        (slope,) = torch.autograd.grad(route(own)(x).sin().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [x, *own.parameters()]))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_the_limits_are_an_attribute():
    layer = bn_ext.BatchNorm1d(4, renorm=(1, 0))
    layer.renorm = (3, 5)
    assert pickle.loads(pickle.dumps(layer)).renorm == (3, 5) and "renorm=(3.0, 5.0)" in repr(layer)
    with pytest.raises(ValueError, match="renorm must be"):
        layer.renorm = (0, 0)
    with pytest.raises(ValueError, match="renorm needs track_running_stats"):
        bn_ext.BatchNorm1d(4, track_running_stats=False, renorm=(3, 5))
    with pytest.raises(ValueError, match="renorm needs running statistics"):
        bn_ext.batch_norm(torch.randn(9, 4), None, None, training=True, renorm=(3, 5))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor", "bn_ext"])
@pytest.mark.parametrize("way", ["layer", "function"])
def test_a_schedule_does_not_recompile(path, fresh_compiler, way, compiler):
    eager = randomized(bn_ext.BatchNorm1d(4, device=path.device))
    layer, counter = copy.deepcopy(eager), CompileCounterWithBackend(compiler)

    def function(x, limits):
        names = "running_mean", "running_var", "weight", "bias", "num_batches_tracked"
        state = {name: getattr(layer, name) for name in names}
        return bn_ext.batch_norm(x, **state, training=True, renorm=limits)

    run = (lambda x, _: layer(x)) if way == "layer" else function
    compiled, frames = torch.compile(run, backend=counter, fullgraph=True), []
    for step in range(1, 6):
        eager.renorm = layer.renorm = limits = (1 + step / 10, step / 10)
        input = path.randn(9, 4) * 3 + 2
        with on_kernels(4):
            outputs = [compiled(input, limits), eager(input)]
            sum(outputs).sin().sum().backward()
        torch.testing.assert_close(*outputs)
        frames.append(counter.frame_count)
    # Dynamo takes a float argument for a constant until it has seen it change.
    assert len(set(frames[way == "function" :])) == 1
    assert_same_gradients(layer, eager)
    assert_same_state(layer, eager)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = bn_ext.BatchNorm1d(4, momentum=0.5, renorm=(3, 5))

    def forward(self, x):
        return self.norm(self.norm(x * 3 + 5).tanh()).tanh()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_recomputation_uses_its_first_pass_r_and_d(fresh_compiler, name):
    plain = randomized(Twice())
    model, batches, found = copy.deepcopy(plain), torch.randn(2, 9, 4), []
    for own, run in ((model, CHECKPOINTS[name](model)), (plain, plain)):
        inputs = batches.clone().requires_grad_()
        loss = sum(run(each).square().sum() for each in inputs)
        own.norm.renorm = (1.1, 0.1)
        loss.backward()
        found.append(inputs.grad)
    torch.testing.assert_close(*found)
    assert_same_gradients(model, plain)
    assert_same_state(model, plain)


def test_export():
    layer, input = randomized(bn_ext.BatchNorm1d(4, renorm=(1.5, 0.5))), torch.randn(9, 4) * 3 + 2
    twin = torch.export.export(copy.deepcopy(layer), (input,)).module()
    torch.testing.assert_close(twin(input), layer(input))
    torch.testing.assert_close(twin.running_var, layer.running_var)
