"""Whole public models: every norm runs on the kernels, and training follows stock's."""

import copy
import runpy
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import bn_ext
from benchmarks.models.public import PUBLIC_MODELS
from tests.support.parity import assert_identical
from tests.support.targets import on_kernels

# ultralytics needs a graphics library to import, and VGG takes a minute in float64.
NAMES = [name for name in PUBLIC_MODELS if name not in ("yolov8n", "vgg11_bn")]
# Dynamo takes long over the others.
COMPILED = ["resnet18", "mobilenet_v2", "regnety_004", "gin", "wav2vec2_conformer"]


def train(model, run, inputs):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for _ in range(3):
        optimizer.zero_grad()
        output = run(*inputs)
        output.sin().mean().backward()
        optimizer.step()
    return output, [each.grad for each in model.parameters()], model.state_dict()


def example(name):
    model, inputs = PUBLIC_MODELS[name](4, 64 if name != "gin" else 8)
    return model.double(), [each.double() if each.is_floating_point() else each for each in inputs]


@pytest.mark.parametrize(
    ("name", "way"),
    [*((name, "convert") for name in NAMES), *((name, "backend") for name in COMPILED)],
)
def test_three_steps_in_float64_equal_stocks(fresh_compiler, name, way):
    stock, inputs = example(name)
    ours = run = copy.deepcopy(stock)
    if way == "convert":
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            bn_ext.convert(ours, fuse_activation=True)
    else:
        run = torch.compile(ours, backend="bn_ext")
    calls = []
    for norm in stock.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            norm.register_forward_hook(lambda *_: calls.append(None))
    expected = train(stock, stock, inputs)
    with on_kernels(2 * len(calls)):
        found = train(ours, run, inputs)
    torch.testing.assert_close(found, expected)
    assert way == "convert" or list(map(type, ours.modules())) == list(map(type, stock.modules()))


def test_fine_tuning_a_pretrained_model_follows_stock():
    with on_kernels():
        found = runpy.run_path(str(Path(__file__).parents[2] / "examples/fine_tuning.py"))
    assert found["ours"] == pytest.approx(found["stock"], rel=1e-6)
    assert found["ours"][-1] < found["ours"][0] / 2


@pytest.mark.parametrize(
    "name", ["resnet18", "mobilenet_v2", "efficientnet_b0", "shufflenet_v2_x1_0"]
)
def test_save_memory_changes_no_bit(name):
    model, inputs = PUBLIC_MODELS[name](4, 64)
    plain, saving = (bn_ext.convert(copy.deepcopy(model), fuse_activation=True) for _ in range(2))
    with on_kernels():
        found = train(saving, bn_ext.save_memory()(saving.__call__), inputs)
    assert_identical(found, train(plain, plain, inputs))
