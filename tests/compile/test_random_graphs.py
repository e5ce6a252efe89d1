"""Seeded random small graphs, compiled with our layers, against eager stock."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import bn_ext
from tests.support.parity import assert_same_gradients, assert_same_state, randomized

pytestmark = pytest.mark.usefixtures("fresh_compiler")

# Each makes a value from a norm, a linear layer and two earlier values.
STEPS = [
    lambda norm, fc, a, b: norm(a),
    lambda norm, fc, a, b: fc(a),
    lambda norm, fc, a, b: (h := fc(a)) + norm(h),
    lambda norm, fc, a, b: (norm(a) + b).relu(),
    lambda norm, fc, a, b: F.silu(b + norm(a)),
    lambda norm, fc, a, b: norm(a).add_(fc(b)).relu_(),
    lambda norm, fc, a, b: fc(b).add_(norm(a)),
    lambda norm, fc, a, b: norm(fc(a).relu_()),
    lambda norm, fc, a, b: norm(a.mT.contiguous().mT) + b,
    lambda norm, fc, a, b: F.hardswish(norm(a)) * b.tanh(),
    lambda norm, fc, a, b: F.elu(norm(a + b) + a),
    # Dynamo cannot trace this one with stock's layer, so it stays the last.
    lambda norm, fc, a, b: norm(a.mT).view(len(a), -1).view_as(a),
]


class Graph(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.norms = nn.ModuleList(nn.BatchNorm1d(6) for _ in steps)
        self.linears = nn.ModuleList(nn.Linear(6, 6) for _ in steps)

    def forward(self, x):
        values = [x]
        for (step, a, b), norm, fc in zip(self.steps, self.norms, self.linears, strict=True):
            values.append(STEPS[step](norm, fc, values[a], values[b]))
        return values[-1] + values[len(values) // 2]


def check(steps, compiler, mode, converts=True):
    stock = randomized(Graph(steps)).double().train(mode != "evaluation")
    stock.requires_grad_(mode != "frozen parameters")
    ours = bn_ext.convert(copy.deepcopy(stock)) if converts else copy.deepcopy(stock)
    run = (lambda x: checkpoint(ours, x, use_reentrant=False)) if mode == "checkpoint" else ours
    input, gradient = torch.randn(2, 5, 6, 6, dtype=torch.float64)
    found = []
    for model in (torch.compile(run, backend=compiler, fullgraph=True), stock):
        leaf = input.clone().requires_grad_()
        with torch.set_grad_enabled(mode not in ("no_grad", "evaluation")):
            output = model(leaf)
        if output.requires_grad:
            output.backward(gradient)
        found.append((output, leaf.grad))
    torch.testing.assert_close(*found)
    assert_same_gradients(ours, stock)
    assert_same_state(ours, stock)


MODES = ["training", "no_grad", "checkpoint", "frozen parameters", "evaluation"]


@pytest.mark.parametrize("mode", MODES)
def test_a_norm_added_to_its_own_input(mode):
    check([(2, 0, 0)], "inductor", mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("compiler", "seed"), [("inductor", 0), *(("bn_ext", seed) for seed in range(6))]
)
def test_random_graphs(compiler, mode, seed):
    chance = random.Random(f"{mode} {seed}")
    converts = seed % 2 == 0
    steps = [
        (
            chance.randrange(len(STEPS) - (not converts)),
            chance.randint(max(index - 1, 0), index),
            chance.randint(0, index),
        )
        for index in range(7)
    ]
    check(steps, compiler, mode, converts)
