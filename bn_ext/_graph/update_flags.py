"""Tells a compiled graph, each time it runs, whether to update the running statistics.

A checkpoint around a compiled function runs its graph twice, and the second run must not update.
The kernels find that out for themselves, but Inductor's own code cannot. So it reads a flag.

The flag is this module's attribute with the name of the device, such as `cpu` or `cuda:0`. Dynamo
makes such a tensor an input of the graph, and fetches it anew for each call.
"""

import functools

import torch
from torch import Tensor

from bn_ext._ops.recomputation import COMPILED, repeats_an_update
from bn_ext._torch import modes


@functools.cache
def _flags(device: str) -> tuple[Tensor, ...]:
    """True and false on a device."""
    return modes.unwatched(lambda: tuple(torch.tensor(x, device=device) for x in (True, False)))


def __getattr__(device: str) -> Tensor:
    if not device.startswith(("cpu", "cuda:")):
        raise AttributeError(device)
    return _flags(device)[repeats_an_update(COMPILED)]
