"""What keeps a call from the kernels, as far as Python can tell.

The native module checks each argument again as it reads it, and raises `Refusal`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from bn_ext._kernels import devices
from bn_ext._torch import modes, names

PLAIN_TYPES = (Tensor, nn.Parameter)


def obstacle(input: Tensor, *others: Any) -> str | None:
    """Why the kernels cannot take an eager call with these arguments, or None."""
    if names.KERNELS.missing:
        return names.KERNELS.describe_loss()
    if type(input) not in PLAIN_TYPES:
        return f"the input is a {type(input).__name__}, not a plain tensor"
    if reason := devices.device_obstacle(input.device):
        return reason
    given = [input, *(each for each in others if isinstance(each, Tensor))]
    for tensor in given:
        if type(tensor) not in PLAIN_TYPES:
            return f"an argument is a {type(tensor).__name__}, not a plain tensor"
    if modes.is_transforming():
        return "a torch.func transform is active"
    if modes.has_dual_level() and _has_tangent(given):
        return "an argument has a tangent for forward-mode differentiation"
    if modes.is_exporting():
        return "torch.export is recording"
    if names.MODES.missing and modes.is_mode_watching():
        return names.MODES.describe_loss()
    if input.layout is not torch.strided:
        return f"the input has layout {input.layout}"
    return None


def _has_tangent(tensors: list[Tensor]) -> bool:
    # Selective checkpointing must see the same operators with and without a dual level.
    with modes.hidden_from_dispatch_modes():
        return any(unpack_dual(each).tangent is not None for each in tensors)
