"""Turns padding and residuals as users have them into what every route takes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bn_ext._spec.checks import HALF_DTYPES
from bn_ext._spec.layout import mask_shape
from bn_ext._torch import state


def as_lengths(lengths: Tensor | Sequence[int], input: Tensor) -> Tensor:
    """Lengths often stay in a list or on the CPU, where packed sequences want them."""
    if not isinstance(lengths, Tensor):
        lengths = torch.tensor(lengths, device="cpu", dtype=None if len(lengths) else torch.int64)
    if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool:
        raise TypeError(f"lengths must be integers, not {lengths.dtype}")
    if lengths.dtype == torch.int64 and lengths.device == input.device:
        return lengths
    return lengths.to(input.device, torch.int64)


def as_mask(mask: Tensor, input: Tensor, channel_dim: int) -> Tensor:
    """Takes integers, and sizes of 1 that broadcast. TorchScript compiles this."""
    if mask.is_floating_point() or mask.is_complex():
        raise TypeError(
            "mask must have dtype torch.bool or an integer one. In a float mask, 0 may mean "
            "padding or, if the mask is additive, a valid position: pass mask != 0 or mask == 0."
        )
    if mask.dtype != torch.bool:
        if not torch.jit.is_scripting():
            _refuse_additive_integers(mask)
        mask = mask != 0
    if mask.dim() == input.dim() and mask.shape[channel_dim] == 1:
        mask = mask.squeeze(1 if channel_dim == 1 else mask.dim() - 1)
    shape = mask_shape(input, channel_dim)
    broadcasts, differs = mask.dim() == len(shape), False
    for dim in range(len(shape) if broadcasts else 0):
        if mask.shape[dim] != shape[dim]:
            broadcasts, differs = broadcasts and mask.shape[dim] == 1, True
    return mask.expand(shape) if broadcasts and differs else mask


def _refuse_additive_integers(mask: Tensor) -> None:
    """Only where looking is free."""
    values = state.readable(mask) if mask.is_cpu and not torch.jit.is_tracing() else None
    if values is None or not values.numel():
        return
    with state.without_transforms(), state.hidden_from_dispatch_modes():
        if values.min() < 0:
            raise ValueError("mask holds negative numbers, as an additive one does: pass mask == 0")


def as_residual(residual: Any, input: Tensor) -> Any:
    """FSDP's mixed precision widens a norm's input to float32, but not its keyword arguments."""
    is_half = isinstance(residual, Tensor) and residual.dtype in HALF_DTYPES
    return residual.float() if is_half and input.dtype == torch.float32 else residual
