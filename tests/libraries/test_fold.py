"""`fold` leaves no norm in the libraries' models."""

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

import bn_ext
from tests.support.folding import checked_fold


def assert_all_fold(model, *inputs):
    assert any(hasattr(each, "running_var") for each in model.modules())
    folded, reasons = checked_fold(model, *inputs or [torch.randn(1, 3, 64, 64)], tolerance=1e-4)
    assert not reasons and not any(hasattr(each, "running_var") for each in folded.modules())
    return folded


def with_unit_gain(model):
    """A deep model's default weights let the input fade, and an early error would fade with it."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, a=0.5)
    return model


@pytest.mark.parametrize(
    "name",
    ["resnet18", "resnext50_32x4d", "mobilenet_v2", "mobilenet_v3_small", "efficientnet_b0"],
)
def test_torchvision(name):
    assert_all_fold(with_unit_gain(torchvision.models.get_model(name)))


@pytest.mark.parametrize(
    "name",
    [
        *("resnet18d", "mobilenetv2_050", "mobilenetv3_small_050", "mobilenetv4_conv_small"),
        *("efficientnet_b0", "tf_efficientnet_lite0"),
    ],
)
def test_timm(name):
    assert_all_fold(with_unit_gain(timm.create_model(name, drop_path_rate=0.1)))


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050"])
def test_timm_frozen(name, converted):
    model = with_unit_gain(timm.create_model(name))
    timm.utils.freeze(model)
    assert any("Frozen" in type(each).__name__ for each in model.modules())
    assert_all_fold(bn_ext.convert(model, fuse_activation=True) if converted else model)


@pytest.mark.parametrize("option", [None, "silu", "relu_first"])
def test_a_layer_of_timm_that_stays(option):
    model = nn.Sequential(nn.Tanh(), timm.layers.BatchNormAct2d(4, act_layer=nn.Sigmoid))
    folded, reasons = checked_fold(
        bn_ext.convert(model, activation=option), torch.randn(2, 4, 3, 3)
    )
    assert list(reasons) == ["1"] and timm.layers.BatchNormAct2d in map(type, folded.modules())


def test_a_detectors_backbone():
    model = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    assert type(model.body.bn1) is FrozenBatchNorm2d
    assert_all_fold(model)


def test_a_frozen_norm_that_broadcasts_stays():
    model = nn.Sequential(nn.Conv2d(3, 1, 1), FrozenBatchNorm2d(4))
    assert "broadcasts" in checked_fold(model, torch.randn(2, 3, 4, 4))[1]["1"]


@pytest.mark.parametrize("converted", [False, True])
def test_detr(converted):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"]
    )
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=32, encoder_layers=1, decoder_layers=1, num_queries=4
    )
    model = with_unit_gain(transformers.DetrModel(config))
    assert DetrFrozenBatchNorm2d in map(type, model.modules())
    assert_all_fold(bn_ext.convert(model) if converted else model)
