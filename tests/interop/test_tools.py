"""PyTorch's tools for modules, on our layer beside stock's."""

import copy

import pytest
import torch
from torch import fx, nn
from torch.nn.utils import fuse_linear_bn_eval, parametrize, prune

import bn_ext
from tests.support.parity import assert_same_gradients, assert_same_state, randomized, twins
from tests.support.targets import on_kernels


def block():
    return nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.ReLU())


def test_symbolic_trace_keeps_the_layer_a_leaf(path):
    ours, stock = twins(block(), path)
    traced = fx.symbolic_trace(ours)
    assert str(traced.graph) == str(fx.symbolic_trace(stock).graph)
    for training in (True, False):
        input = path.randn(9, 4)
        with on_kernels(1):
            torch.testing.assert_close(traced.train(training)(input), stock.train(training)(input))


def test_symbolic_trace_with_extras_hooks_and_the_function(path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = bn_ext.BatchNorm1d(4, activation="relu")
            self.norm.register_forward_hook(lambda _, __, output: output * 2)

        def forward(self, x, mask):
            y = self.norm(x, mask=mask, residual=x)
            return y + bn_ext.batch_norm(y, None, None, training=True, mask=mask)

    model, input = Model().to(path.device), path.randn(9, 4)
    mask = input[:, 0] > -1
    with on_kernels(4):
        torch.testing.assert_close(fx.symbolic_trace(model)(input, mask), model(input, mask))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_casts_nothing(path, dtype):
    ours, stock = twins(block(), path)
    input = path.randn(40, 4)
    with torch.autocast(path.device, dtype), on_kernels(3):
        output, expected = ours(input), stock(input)
        output.sum().backward()
        assert_same_state(ours, stock)
        assert ours[1](input).dtype == torch.float32
    assert output.dtype == dtype and ours[1].weight.grad.dtype == torch.float32
    torch.testing.assert_close(output, expected)


@pytest.mark.parametrize("first", ["convert", "modify"])
@pytest.mark.parametrize(
    "modify",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: parametrize.register_parametrization(layer, "weight", nn.Softplus()),
        lambda layer: parametrize.register_parametrization(layer, "bias", nn.Tanh()),
    ],
)
def test_pruning_and_parametrization(path, modify, first):
    stock = randomized(nn.BatchNorm1d(4)).to(path.device)
    ours = copy.deepcopy(stock)
    for step in [bn_ext.convert, modify][:: 1 if first == "convert" else -1]:
        step(ours)
    modify(stock)
    input, gradient = path.randn(2, 9, 4)
    with on_kernels(2):
        ours(input).backward(gradient)
    stock(input).backward(gradient)
    assert_same_gradients(ours, stock)
    assert_same_state(ours, stock)
    for name in list(getattr(ours, "parametrizations", ())):
        parametrize.remove_parametrizations(ours, name)
    assert type(ours) is bn_ext.BatchNorm1d
    torch.testing.assert_close(ours(input), stock(input))


def test_update_bn(path):
    ours, stock = twins(block(), path)
    batches = list(path.randn(5, 9, 4))
    with on_kernels(5):
        torch.optim.swa_utils.update_bn(batches, ours)
    torch.optim.swa_utils.update_bn(batches, stock)
    assert_same_state(ours, stock)


def test_fusing_into_a_linear_layer(path):
    ours, _ = twins(block().eval(), path)
    input = path.randn(9, 4)
    torch.testing.assert_close(fuse_linear_bn_eval(ours[0], ours[1])(input), ours[:2](input))


def test_fuse_modules_after_revert():
    ours = bn_ext.convert(randomized(block()).eval())
    input = torch.randn(9, 4)
    expected = ours(input)
    fused = torch.ao.quantization.fuse_modules(bn_ext.revert(ours), ["0", "1"])
    torch.testing.assert_close(fused(input), expected)


def test_saved_tensor_hooks(path):
    ours, stock = twins(block(), path)
    input = path.randn(9, 4)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone), on_kernels(2):
        ours(input).square().sum().backward()
    stock(input).square().sum().backward()
    assert_same_gradients(ours, stock)
