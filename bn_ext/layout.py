"""Memory formats, and what the kernels can walk."""

from typing import Any

import torch
from torch import Tensor

from .call import Call


def keeps_channels_last(input: Tensor, channel_dim: int) -> bool:
    """Whether the output is channels-last. As in stock, 2-D and 3-D output never is."""
    if input.dim() not in [4, 5] or channel_dim != 1 or input.is_contiguous():
        return False
    moved = input.movedim(1, input.dim() - 1)
    in_order = input.stride(1) > 0
    for dim in range(1, input.dim()):
        in_order = in_order and moved.stride(dim) <= moved.stride(dim - 1)
    return moved.is_contiguous() or in_order


_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def is_standard(tensor: Tensor, channel_dim: int) -> bool:
    """Whether the tensor is laid out as its own output would be."""
    if tensor.is_contiguous():
        return True
    last = _CHANNELS_LAST.get(tensor.ndim)
    return last is not None and channel_dim == 1 and tensor.is_contiguous(memory_format=last)


def output_format(input: Tensor, channel_dim: int) -> torch.memory_format:
    keeps = keeps_channels_last(input, channel_dim)
    return _CHANNELS_LAST[input.ndim] if keeps else torch.contiguous_format


def mask_shape(input: Tensor, channel_dim: int) -> list[int]:
    shape = list(input.shape)
    return shape[:-1] if channel_dim == -1 else shape[:1] + shape[2:]


def walkable(tensor: Any, channel_dim: int) -> Any:
    """The same values, with one stride for all spatial dimensions. Only a crop needs a copy."""
    if tensor is None or is_standard(tensor, channel_dim):
        return tensor
    start, end = (2, -1) if channel_dim == 1 else (1, -2)
    return tensor.flatten(start, end).view(tensor.shape)


def with_walkable_mask(call: Call) -> Call:
    return call if call.mask is None else call._replace(mask=call.mask.contiguous())
