"""The arithmetic of folding a scale and a shift into a layer. Both are float64, on the CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
# A layer is any module that passes its own weight and bias to one of these.
FUNCTIONS = (F.linear, F.conv1d, F.conv2d, F.conv3d, *TRANSPOSED)


def fold_into_output(
    layer: Any, groups: int, scale: Tensor, shift: Tensor, is_transposed: bool
) -> None:
    """Makes the layer compute `layer(x) * scale + shift`."""
    weight, bias = _read(layer, groups)
    # A transposed convolution has its input channels first.
    shape = (groups, 1, -1, 1) if is_transposed else (groups, -1, 1, 1)
    _write(layer, weight * scale.view(shape), bias * scale + shift)


def fold_into_input(layer: Any, groups: int, scale: Tensor, shift: Tensor, start: int) -> None:
    """Makes the layer compute `layer(x * scale + shift)`, for x's channels from `start` on."""
    weight, bias = _read(layer, groups)
    others = start, groups * weight.shape[2] - start - len(scale)
    scale = F.pad(scale, others, value=1).view(groups, 1, -1, 1)
    shift = F.pad(shift, others, value=0).view(groups, 1, -1, 1)
    _write(layer, weight * scale, bias + (weight * shift).sum((2, 3)).flatten())


def _read(layer: Any, groups: int) -> tuple[Tensor, Tensor | int]:
    """The bias, and the weight by group, its own two leading dimensions, and position."""
    weight = layer.weight.detach().cpu().double()
    weight = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    return weight, 0 if layer.bias is None else layer.bias.detach().cpu().double()


def _write(layer: Any, weight: Tensor, bias: Tensor) -> None:
    old = layer.weight
    # This keeps a channels_last weight as it is.
    new = torch.empty_like(old).copy_(weight.reshape(old.shape))
    layer.weight = nn.Parameter(new, old.requires_grad)
    layer.bias = nn.Parameter(bias.to(old), old.requires_grad)
