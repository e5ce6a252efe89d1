"""Seeded random graphs, with writes at random times, inside and outside of `save_memory`."""

import contextlib
import copy
import functools
import random

import torch
import torch.nn.functional as F
from torch import nn

import bn_ext
from tests.memory.support import (
    held_bytes,
)
from tests.support.parity import assert_identical, randomized

WIDTH, ROWS, LAYERS = 8, 256, 12

UNARY = [
    *(torch.relu, F.silu, torch.tanh, F.gelu, F.hardswish, torch.sin),
    *(torch.relu_, torch.sigmoid_, functools.partial(F.silu, inplace=True)),
    lambda a: a.reshape(-1).view(a.shape),
    lambda a: a.mT.contiguous().mT,
    lambda a: a * a.mean(0, keepdim=True).sigmoid(),
]
BINARY = [torch.add, torch.mul, torch.Tensor.add_, lambda a, b: torch.cat([a, b])[::2]]


def without_modes(tensor):
    with torch._C.DisableTorchFunction():
        tensor.data.mul_(0.5)


WRITES = [
    lambda t: t.data.clamp_(-0.5, 0.5),
    lambda t: t.detach().add_(1),
    lambda t: t.detach().numpy().__imul__(2),
    lambda t: setattr(t, "data", t.detach().cos()),
    without_modes,
]


def layers():
    pairs = [(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)) for _ in range(LAYERS)]
    return randomized(nn.ModuleList(map(nn.ModuleList, pairs)))


def forward(model, input, seed, write_rate, escaped):
    """Works on a few live tensors. Some get written, and some are put in `escaped` for later."""
    chance, live = random.Random(seed), [input * 1]
    for linear, norm in model:
        norm.train(chance.random() < 0.8)
        live.append(norm(linear(live[-1]) if chance.random() < 0.8 else live[-1]))
        for _ in range(chance.randrange(3)):
            if chance.random() < 0.6:
                function, others = chance.choice(UNARY), []
            else:
                function, others = chance.choice(BINARY), [chance.choice(live[:-1])]
            # Overwriting what an operator has saved would make most graphs an error.
            is_saved = hasattr(live[-1].grad_fn, "_raw_saved_result")
            if not is_saved:
                live[-1] = function(live[-1], *others)
        if chance.random() < write_rate:
            chance.choice(WRITES)(chance.choice(live))
        if chance.random() < write_rate:
            escaped.append(chance.choice(live))
        live = live[-chance.randint(1, 3) :]
    return live[-1].sin().sum()


def outcome(model, input, seed, context):
    model, input, escaped = copy.deepcopy(model), input.clone().requires_grad_(), []
    with context():
        loss = forward(model, input, seed, 0.08, escaped)
    chance = random.Random(seed)
    while escaped:
        chance.choice(WRITES)(escaped.pop())
    try:
        loss.backward()
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return None
    return [input.grad, [each.grad for each in model.parameters()], model.state_dict()]


def test_writes_give_the_same_gradients_or_the_same_error():
    model, input, finished = bn_ext.convert(layers()), torch.randn(16, WIDTH), 0
    for seed in range(150):
        expected = outcome(model, input, seed, contextlib.nullcontext)
        found = outcome(model, input, seed, bn_ext.save_memory)
        assert (found is None) == (expected is None), f"seed {seed}"
        assert_identical(found, expected)
        finished += found is not None
    assert 75 < finished < 150


def test_bytes_against_stock():
    stock, input, shares = layers(), torch.randn(ROWS, WIDTH), []
    ours = bn_ext.convert(copy.deepcopy(stock))
    for seed in range(20):
        held = [
            held_bytes(functools.partial(forward, model, input, seed, 0, []), context)
            for model, context in ((ours, bn_ext.save_memory), (stock, contextlib.nullcontext))
        ]
        shares.append(held[0] / held[1])
    assert max(shares) < 0.8 and sum(shares) / len(shares) < 0.6
