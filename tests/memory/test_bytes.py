"""The bytes that whole models hold under `save_memory`, against stock's."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import bn_ext
from tests.memory.support import (
    held_bytes,
    step,
)
from tests.support.parity import assert_identical, randomized
from tests.support.targets import on_kernels


def share_of_stock(stock, input, ours=None, context=bn_ext.save_memory, **options):
    ours = ours or bn_ext.convert(copy.deepcopy(stock), fuse_activation=True, **options)
    with context():
        ours(input)
    held = held_bytes(lambda: ours(input).sum(), context)
    return held / held_bytes(lambda: stock(input).sum())


@pytest.mark.parametrize(
    ("name", "share"), [("resnet18", 0.6), ("mobilenet_v2", 0.4), ("efficientnet_b0", 0.4)]
)
def test_public_models(name, share):
    stock = getattr(pytest.importorskip("torchvision").models, name)(num_classes=4)
    assert share_of_stock(stock, torch.randn(4, 3, 64, 64)) < share


def test_the_backend(fresh_compiler):
    resnet = pytest.importorskip("torchvision").models.resnet
    stock = nn.Sequential(nn.Conv2d(8, 8, 1), *(resnet.BasicBlock(8, 8) for _ in range(3)))
    compiled = torch.compile(copy.deepcopy(stock), backend="bn_ext")
    assert share_of_stock(stock, torch.randn(4, 8, 16, 16), compiled) < 0.56


@pytest.mark.parametrize("kind", ["evaluation", "FrozenBatchNorm2d"])
def test_a_frozen_model_holds_no_more_than_stock_or_than_without(kind):
    torchvision = pytest.importorskip("torchvision")
    layer = nn.BatchNorm2d if kind == "evaluation" else torchvision.ops.FrozenBatchNorm2d
    stock, input = torchvision.models.resnet18(norm_layer=layer).eval(), torch.randn(4, 3, 64, 64)
    for each in stock.modules():
        if isinstance(each, layer):
            each.requires_grad_(False)
    inside = share_of_stock(stock, input)
    assert inside <= share_of_stock(stock, input, context=contextlib.nullcontext)
    # A norm's table of statistics is a few numbers for each channel.
    assert inside < (1 if kind == "evaluation" else 1.06)


def mlp(order):
    kinds = {
        "L": lambda: nn.Linear(32, 32),
        "N": lambda: nn.BatchNorm1d(32),
        "R": nn.ReLU,
        "S": nn.Sigmoid,
        "D": lambda: nn.Dropout(0.3),
    }
    return randomized(nn.Sequential(*(kinds[each]() for each in order * 4), nn.Linear(32, 1)))


def test_a_relu_before_the_norm_that_is_not_fused():
    stock = mlp("LRN")
    assert share_of_stock(stock, torch.randn(512, 32), bn_ext.convert(copy.deepcopy(stock))) < 0.52


# After a sigmoid the dropout runs by itself.
ORDERS = ["LNRD", "LRND", "LNSD"]


@pytest.mark.parametrize("order", ORDERS)
def test_an_mlp_with_dropout(order):
    """One tensor is left of the four that stock holds, or of three with the ReLU first."""
    share = share_of_stock(mlp(order), torch.randn(512, 32), fuse_dropout=True)
    assert share < (0.35 if order == "LRND" else 0.3)


@pytest.mark.parametrize("order", ORDERS)
def test_a_recipe_drops_the_same_elements(path, order):
    model = bn_ext.convert(mlp(order), fuse_activation=True, fuse_dropout=True).to(path.device)
    input, zeros = path.randn(200, 32), []
    model[-1].register_forward_pre_hook(lambda _, args: zeros.append((args[0] == 0).sum().item()))
    with on_kernels():
        found = step(model, input, bn_ext.save_memory)[0]
    assert_identical(found, step(model, input, contextlib.nullcontext)[0])
    model[-2].p = 0.0
    model(input)
    assert zeros[0] == zeros[1]
    assert 1 - (input.numel() - zeros[0]) / (input.numel() - zeros[2]) == pytest.approx(
        0.3, abs=0.04
    )
