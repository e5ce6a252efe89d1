"""Which devices the kernels run on."""

import functools
import warnings

import torch

from bn_ext import _kernels
from bn_ext._kernels import self_check
from bn_ext._torch import modes

# The GPUs on which the kernels have loaded, and have agreed with stock. The native module reads it.
checked_gpus: set[torch.device] = set()
_failures: dict[torch.device, str] = {}


def device_obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on a device, or None. The first call for a GPU tries them out."""
    if device.type == "cpu" or device in checked_gpus:
        return None
    if device.type != "cuda" or torch.version.hip is not None:
        return f"there are no kernels for {device.type} tensors"
    if device in _failures:
        return _failures[device]
    # Neither of these obstacles is remembered, so a later call tries again.
    if torch.cuda.is_current_stream_capturing():
        return "the kernels cannot be checked on this GPU while a CUDA graph is being captured"
    try:
        failure = modes.unwatched(_examine, device)
    except torch.OutOfMemoryError:
        return "there is too little free memory to check the kernels on this GPU"
    if failure is None:
        checked_gpus.add(device)
        return None
    _failures[device] = failure[0]
    _warn_once(*failure)
    return failure[0]


def _examine(device: torch.device) -> tuple[str, str] | None:
    """The cause and the remedy, if the kernels do not load on this GPU or give wrong results."""
    if obstacle := _kernels.module.cuda_obstacle(device.index):
        return obstacle
    try:
        error = self_check.largest_error(device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as failure:
        return f"they fail on {device} ({failure})", "Please report this"
    if error < self_check.TOLERANCE:
        return None
    return f"on {device} they differ from stock by {error:.1e}", "Please report this"


@functools.cache
def _warn_once(cause: str, remedy: str) -> None:
    warnings.warn(
        f"bn_ext cannot use its CUDA kernels, and so uses PyTorch's operators: {cause}. {remedy}.",
        stacklevel=2,
    )
