"""The norms of timm and torchvision, converted."""

import copy
import importlib
import pickle
import re
from pathlib import Path

import pytest
import timm
import torch
import transformers
from monai.data import MetaTensor
from monai.networks.nets import UNet
from timm.layers import BatchNormAct2d, FrozenBatchNormAct2d, convert_sync_batchnorm
from torch import nn
from torchvision.models import resnet18
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d

import bn_ext
from tests.support.parity import assert_same_gradients, assert_same_state, fused_activations
from tests.support.saved import saved_bytes
from tests.support.targets import on_kernels


class Doubled(BatchNormAct2d):
    def forward(self, x):
        return 2 * super().forward(x)


# Each model, and what its norm fuses.
MODELS = {
    "ReLU": (lambda: BatchNormAct2d(4), "relu"),
    "SiLU": (lambda: BatchNormAct2d(4, act_layer="silu"), "silu"),
    "hardswish": (lambda: BatchNormAct2d(4, act_layer="hard_swish"), "hardswish"),
    "no activation": (lambda: BatchNormAct2d(4, apply_act=False), None),
    "tanh": (lambda: BatchNormAct2d(4, act_layer="tanh"), None),
    "dropout": (lambda: BatchNormAct2d(4, drop_layer=nn.Dropout), None),
    "subclass": (lambda: Doubled(4), "relu"),
    "synchronized": (lambda: convert_sync_batchnorm(BatchNormAct2d(4)), "relu"),
    "frozen": (lambda: FrozenBatchNorm2d(4), None),
    "frozen, eps of 0": (lambda: FrozenBatchNorm2d(4, eps=0.0), None),
    "frozen, in a sequence": (lambda: nn.Sequential(FrozenBatchNorm2d(4), nn.ReLU()), "relu"),
    "frozen, timm's": (lambda: FrozenBatchNormAct2d(4), "relu"),
    "torchvision's block": (lambda: Conv2dNormActivation(4, 4, activation_layer=nn.ReLU6), "relu6"),
}


def twins(name, **arguments):
    stock = nn.Sequential(MODELS[name][0]())
    for tensor in stock.state_dict().values():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 1.5)
    return bn_ext.convert(copy.deepcopy(stock), fuse_activation=True, **arguments), stock


def step(model, input):
    torch.manual_seed(1)
    input = input.clone().requires_grad_()
    output = model(input)
    output.sin().sum().backward()
    return output, input.grad


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_it_runs_on_the_kernels_pickles_and_reverts(name, sync):
    (ours, stock), input = twins(name, sync=sync), torch.randn(5, 4, 3, 3)
    ours = pickle.loads(pickle.dumps(ours))
    for mine, theirs in zip(ours.modules(), stock.modules(), strict=True):
        assert isinstance(mine, type(theirs))
    with on_kernels(2), fused_activations() as fused:
        found = step(ours, input)
    torch.testing.assert_close(found, step(stock, input))
    assert fused == [MODELS[name][1]] == [each.activation for each in bn_ext.summary(ours).norms]
    assert_same_gradients(ours, stock)
    assert_same_state(ours, stock)
    assert list(map(type, bn_ext.revert(ours).modules())) == list(map(type, stock.modules()))


def frozen(model):
    timm.utils.freeze(model)
    return model


TOOLS = {
    "FX": torch.fx.symbolic_trace,
    "export": lambda model: torch.export.export(model, (torch.randn(5, 4, 3, 3),)).module(),
    "backend": lambda model: torch.compile(model, backend="bn_ext", fullgraph=True),
    "freeze": frozen,
    "convert_sync_batchnorm": convert_sync_batchnorm,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize(
    "name", ["SiLU", "frozen, eps of 0", "frozen, timm's", "torchvision's block"]
)
def test_tools(fresh_compiler, name, tool):
    (ours, stock), input = twins(name), torch.randn(5, 4, 3, 3)
    torch.testing.assert_close(TOOLS[tool](ours.eval())(input), stock.eval()(input))


def test_the_inner_activation_may_be_hooked_or_swapped():
    (ours, stock), input = twins("ReLU"), torch.randn(5, 4, 3, 3)
    for model in (ours, stock):
        model[0].act.register_forward_pre_hook(lambda _, inputs: inputs[0] - 1)
    torch.testing.assert_close(ours(input), stock(input))
    ours[0].act = stock[0].act = nn.ELU()
    torch.testing.assert_close(ours(input), stock(input))


@pytest.mark.parametrize("shape", [(4, 3, 3), (2, 1, 3, 3), (2, 5, 4, 3, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_frozen_norm_promotes_and_broadcasts_as_before(shape, dtype):
    (ours, stock), input = twins("frozen"), torch.randn(shape, dtype=dtype)
    with on_kernels(1):
        torch.testing.assert_close(ours(input), stock(input), rtol=1e-5, atol=1e-5)


def test_feature_extraction():
    input = torch.randn(2, 3, 32, 32)
    for stock, extract, node in [
        (resnet18(), create_feature_extractor, "layer1.0.bn2"),
        (timm.create_model("regnety_002"), timm.models.create_feature_extractor, "stem.bn"),
    ]:
        ours = bn_ext.convert(copy.deepcopy(stock.eval()), fuse_activation=True)
        with on_kernels():
            torch.testing.assert_close(*(extract(each, [node])(input) for each in (ours, stock)))


def frozen_classes_of_transformers():
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in re.findall(r"^class (\w*Frozen\w*Norm\w*)", file.read_text(), re.MULTILINE):
            yield getattr(
                importlib.import_module(f"transformers.models.{file.parent.name}.{file.stem}"), name
            )


def test_every_frozen_class_of_transformers():
    kinds, input = list(frozen_classes_of_transformers()), torch.randn(5, 4, 3, 3)
    assert len(kinds) >= 14
    for kind in kinds:
        stock = kind(4)
        for buffer in stock.buffers():
            buffer.uniform_(0.5, 1.5)
        stock.running_var /= 1000
        ours = pickle.loads(pickle.dumps(bn_ext.convert(copy.deepcopy(stock))))
        with on_kernels(2):
            found = step(ours.double(), input.double())
        torch.testing.assert_close(found, step(stock.double(), input.double()))


def test_monais_tensors_stay_on_the_kernels():
    stock = UNet(2, 1, 2, (4, 8), (2,), norm="batch", num_res_units=1)
    ours = bn_ext.convert(copy.deepcopy(stock), fuse_activation=True)
    input = MetaTensor(torch.randn(2, 1, 8, 8), meta={"patient": 7})
    with on_kernels():
        output, expected = (step(each, input)[0] for each in (ours, stock))
    assert type(output) is MetaTensor and output.meta["patient"] == 7
    torch.testing.assert_close(output.as_tensor(), expected.as_tensor())
    assert_same_gradients(ours, stock)
    assert_same_state(ours, stock)
    assert saved_bytes(lambda: ours(input)) <= saved_bytes(lambda: stock(input))
