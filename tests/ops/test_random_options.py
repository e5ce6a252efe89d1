"""Seeded random models with every option: under both checkpoints, written to before backward, and
beside stock's memory."""

import contextlib
import copy
import random

import pytest
import torch
from torch import nn

import bn_ext
from bn_ext._spec.activations import ACTIVATIONS
from tests.support.checkpoints import CHECKPOINTS
from tests.support.norms import Frozen
from tests.support.parity import assert_same_state, randomized, without_kernels
from tests.support.saved import saved_bytes
from tests.support.targets import on_kernels

MODULES = [each.module for each in ACTIVATIONS.values() if each.module] + [nn.Identity, nn.Tanh]


class Block(nn.Module):
    def __init__(self, chance):
        super().__init__()
        self.norm = bn_ext.BatchNorm1d(
            4,
            momentum=chance.choice([0.5, None]),
            activation=chance.choice([None, *ACTIVATIONS]),
            ghost_batch_size=chance.choice([None, 2, 5]),
            allow_single_element=True,
            renorm=chance.choice([None, (3, 5)]),
            frozen=chance.random() < 0.15,
            dropout=chance.choice([0, 0.3]),
        )
        self.linear, self.adds = nn.Linear(4, 4), chance.random() < 0.5
        self.mask = torch.arange(9) % 4 > 0 if chance.random() < 0.3 else None

    def forward(self, x):
        return self.norm(self.linear(x), mask=self.mask, residual=x if self.adds else None)


def two_forwards_and_a_backward(run, model, inputs):
    torch.manual_seed(1)
    inputs = inputs.clone().requires_grad_()
    sum(run(each).sin().sum() for each in inputs).backward()
    return inputs.grad, [each.grad for each in model.parameters()], model.state_dict()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("kernels", [on_kernels, without_kernels])
@pytest.mark.parametrize(
    "name", ["reentrant", "non-reentrant", "non-reentrant in reentrant", "selective"]
)
@pytest.mark.parametrize("seed", range(6))
def test_a_checkpoint_changes_nothing(seed, name, kernels):
    chance = random.Random(seed)
    blocks = [Block(chance) for _ in range(3)]
    plain = randomized(nn.Sequential(*blocks, blocks[0])).double()
    model, inputs = copy.deepcopy(plain), torch.randn(2, 9, 4, dtype=torch.float64) * 2 + 1
    with kernels():
        found = two_forwards_and_a_backward(CHECKPOINTS[name](model), model, inputs)
        torch.testing.assert_close(found, two_forwards_and_a_backward(plain, plain, inputs))


def random_twins(chance):
    layers = []
    for _ in range(4):
        norm = chance.choice([nn.BatchNorm1d, nn.BatchNorm1d, Frozen])(16)
        norm.train(chance.random() < 0.7).requires_grad_(chance.random() < 0.7)
        layers += [nn.Linear(16, 16), norm, chance.choice(MODULES)()]
    stock = randomized(nn.Sequential(*layers)).double()
    return bn_ext.convert(copy.deepcopy(stock), fuse_activation=True), stock


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_writes_before_backward_have_stocks_effect(seed, create_graph):
    (ours, stock), found = random_twins(random.Random(seed)), []
    input = torch.randn(20, 16, dtype=torch.float64, requires_grad=True)
    for model in (ours, stock):
        loss = model(input).sin().sum()
        for norm in model[1::3]:
            with torch.no_grad():
                norm.bias += 0.5
            # Weight clipping. Stock uses the new weight, and in evaluation we keep forward's.
            if norm.weight.requires_grad or norm.training:
                norm.weight.data.clamp_(max=0.8)
        wanted = [input, *(each for each in model.parameters() if each.requires_grad)]
        with contextlib.nullcontext() if create_graph or model is stock else on_kernels():
            found.append(torch.autograd.grad(loss, wanted, create_graph=create_graph))
    torch.testing.assert_close(*found)
    assert_same_state(ours, stock)


@pytest.mark.parametrize("seed", range(10))
def test_no_more_is_kept_than_by_stock(seed):
    (ours, stock), input = random_twins(random.Random(seed)), torch.randn(50, 16).double()
    assert 0 < saved_bytes(lambda: ours(input)) <= saved_bytes(lambda: stock(input))


def test_a_bias_from_inference_mode():
    layer, input = bn_ext.BatchNorm1d(4, activation="relu"), torch.randn(8, 4)
    del layer.bias
    with torch.inference_mode():
        layer.bias = torch.ones(4)
    with on_kernels(2):
        layer(input).sum().backward()
    weight = torch.ones(4, requires_grad=True)
    nn.functional.batch_norm(input, None, None, weight, torch.ones(4), True).relu().sum().backward()
    torch.testing.assert_close(layer.weight.grad, weight.grad)
