"""Which devices the kernels run on."""

import functools
import warnings

import torch

from bn_ext import _kernels


@functools.cache
def device_obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on a device, or None."""
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip is not None:
        return f"there are no kernels for {device.type} tensors"
    obstacle = _kernels.module.cuda_obstacle(device.index)
    return None if obstacle is None else _warn_once(*obstacle)


@functools.cache
def _warn_once(cause: str, remedy: str) -> str:
    warnings.warn(
        f"bn_ext cannot use its CUDA kernels, and so uses PyTorch's slower operators: {cause}. "
        f"{remedy}.",
        stacklevel=2,
    )
    return cause
