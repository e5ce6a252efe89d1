"""Memory formats, and the three dimensions that the kernels see."""

from typing import Any

import torch
from torch import Tensor

from . import native
from .call import Call


def keeps_channels_last(input: Tensor, channel_dim: int) -> bool:
    """Whether the output is channels-last. As in stock, 2-D and 3-D output never is."""
    if input.dim() not in [4, 5] or channel_dim != 1 or input.is_contiguous():
        return False
    stride = input.stride(1)
    return input.movedim(1, -1).is_contiguous() or (stride > 0 and stride < input.stride(-1))


def output_format(input: Tensor, channel_dim: int) -> torch.memory_format:
    if not keeps_channels_last(input, channel_dim):
        return torch.contiguous_format
    return torch.channels_last if input.dim() == 4 else torch.channels_last_3d


def mask_shape(input: Tensor, channel_dim: int) -> list[int]:
    shape = list(input.shape)
    return shape[:-1] if channel_dim == -1 else shape[:1] + shape[2:]


def flatten(call: Call, input: Tensor, *others: Tensor | None) -> list[Any]:
    """Joins the spatial dimensions. Our own results always allow that without a copy."""
    if any(other is not None and other.shape != input.shape for other in others):
        raise native.module.Refusal("an operand does not have the input's shape")
    start, end = (2, -1) if call.channel_dim == 1 else (1, -2)
    return [None if each is None else each.flatten(start, end) for each in (input, *others)]


def flatten_mask(call: Call, input: Tensor) -> Call:
    mask = call.mask
    if mask is None and call.lengths is None:
        return call
    if not isinstance(mask, Tensor) or list(mask.shape) != mask_shape(input, call.channel_dim):
        raise native.module.Refusal("input of this rank needs a mask of its own shape")
    return call._replace(mask=mask.flatten(1))
