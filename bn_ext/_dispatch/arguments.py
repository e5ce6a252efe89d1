"""Turns padding and residuals as users have them into what every route takes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bn_ext._spec.checks import HALF_DTYPES
from bn_ext._spec.layout import mask_shape
from bn_ext._torch import modes


def as_lengths(lengths: Tensor | Sequence[int], input: Tensor) -> Tensor:
    """The lengths as int64 on the input's device, from a list or a tensor on any device."""
    if not isinstance(lengths, Tensor):
        lengths = torch.tensor(lengths, device="cpu", dtype=None if len(lengths) else torch.int64)
    if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool:
        raise TypeError(f"lengths must be integers, not {lengths.dtype}")
    if lengths.dtype == torch.int64 and lengths.device == input.device:
        return lengths
    if not (lengths.is_cpu and input.is_cuda):
        return lengths.to(input.device, torch.int64)
    # From any but pinned memory, a copy would first wait for the work that is queued on the stream.
    lengths = lengths.to(torch.int64, copy=True)
    lengths = lengths if modes.is_recording_graph() else lengths.pin_memory()
    return lengths.to(input.device, non_blocking=True)


def as_mask(mask: Tensor, input: Tensor, channel_dim: int) -> Tensor:
    """The mask as bool and without a channel dimension, with its sizes of 1 expanded."""
    if mask.is_floating_point() or mask.is_complex():
        raise TypeError(
            "mask must have dtype torch.bool or an integer one. In a float mask, 0 may mean "
            "padding or, if the mask is additive, a valid position: pass mask != 0 or mask == 0."
        )
    if mask.dtype != torch.bool:
        _refuse_additive_integers(mask)
        mask = mask != 0
    if mask.dim() == input.dim() and mask.shape[channel_dim] == 1:
        mask = mask.squeeze(1 if channel_dim == 1 else mask.dim() - 1)
    shape = mask_shape(input, channel_dim)
    if mask.dim() != len(shape) or list(mask.shape) == shape:
        return mask
    broadcasts = all(own in (1, size) for own, size in zip(mask.shape, shape, strict=True))
    return mask.expand(shape) if broadcasts else mask


def _refuse_additive_integers(mask: Tensor) -> None:
    """Checks the mask's values, on the CPU only, where reading them does not stall a device."""
    values = modes.readable(mask) if mask.is_cpu else None
    if values is None or not values.numel():
        return
    with modes.without_transforms(), modes.hidden_from_dispatch_modes():
        if values.min() < 0:
            raise ValueError("mask holds negative numbers, as an additive one does: pass mask == 0")


def as_residual(residual: Any, input: Tensor) -> Any:
    """The residual, widened to meet float32 input. FSDP widens only positional arguments."""
    is_half = isinstance(residual, Tensor) and residual.dtype in HALF_DTYPES
    return residual.float() if is_half and input.dtype == torch.float32 else residual
