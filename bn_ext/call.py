"""The arguments of one call that get no gradient."""

from typing import NamedTuple

from torch import Tensor


class Call(NamedTuple):
    """csrc/binding/request.h reads these fields by position."""

    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None = None
    mask: Tensor | None = None
    lengths: Tensor | None = None
    # Whether to normalize with the batch's statistics, and update the buffers that are given.
    training: bool = False
    momentum: float | None = 0.1
    eps: float = 1e-5
    activation: str | None = None
    negative_slope: float = 0.01
    channel_dim: int = 1
    ghost_batch_size: int | None = None
    allow_single_element: bool = False


def ghost_batch_count(samples: int, call: Call) -> int:
    """The number of pieces that have statistics of their own."""
    size = call.ghost_batch_size
    if size is None or not call.training:
        return 1
    # Arithmetic without a branch, which would tie a compiled graph to one batch size.
    return max((samples + size - 1) // size, 1)


def writes_buffers(call: Call) -> bool:
    return call.training and not (call.running_mean is None and call.num_batches_tracked is None)
