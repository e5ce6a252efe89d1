"""Detectors' backbones, whose norms are frozen, with random weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.models.libraries import import_library
from benchmarks.models.networks import Example
from benchmarks.models.public import Selecting, images

# Both projects train on two images for each device, though on larger ones.
_SAMPLES, _SIDE = 2, 256


def _as_if_trained(model: nn.Module) -> nn.Module:
    """A new frozen norm is the identity, which would hide errors, and let the values grow."""
    ranges = {"weight": (0.3, 0.7), "bias": (-0.1, 0.1)}
    ranges |= {"running_mean": (-0.1, 0.1), "running_var": (0.5, 1.5)}
    for norm in model.modules():
        if hasattr(norm, "running_var"):
            for name, bounds in ranges.items():
                nn.init.uniform_(getattr(norm, name), *bounds)
    return model


def _detr() -> Example:
    """timm's ResNet-50 with transformers' own frozen class, as `DetrConfig` builds it."""
    library = import_library("transformers.models.detr.modeling_detr")
    backbone = _as_if_trained(library.DetrConvEncoder(library.DetrConfig()))
    mask = torch.ones(_SAMPLES, _SIDE, _SIDE, dtype=torch.long)
    return Selecting(backbone, lambda maps: maps[-1][0]), (*images(_SAMPLES, _SIDE), mask)


def _all_levels(maps: dict[str, Tensor]) -> Tensor:
    return torch.cat([each.mean(1).flatten(1) for each in maps.values()], 1)


def _resnet_fpn() -> Example:
    """The backbone of torchvision's Faster R-CNN. Its last three stages and the pyramid train."""
    library = import_library("torchvision.models.detection.backbone_utils")
    backbone = _as_if_trained(library.resnet_fpn_backbone(backbone_name="resnet50", weights=None))
    return Selecting(backbone, _all_levels), images(_SAMPLES, _SIDE)


FROZEN_MODELS: dict[str, Callable[[], Example]] = {
    "DETR backbone": _detr,
    "resnet_fpn_backbone": _resnet_fpn,
}
