"""The formula's part in synchronization.

It sends the very messages that the kernels send, so the ranks need not all take the same route.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bn_ext._collectives import Shared, Summed, gather, refuse_uneven_join


def merge_ranks(count: Tensor, mean: Tensor, variance: Tensor, group: Any) -> Tensor:
    """The count, mean and variance of the joined batch, as the rows of a float64 table."""
    refuse_uneven_join()
    own = torch.stack([each.expand_as(mean).flatten().double() for each in (count, mean, variance)])
    counts, means, variances = gather(own[None], group).unbind(1)
    count = counts.sum(0)
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    return torch.stack([count, mean, (shares * (variances + (means - mean).square())).sum(0)])


def through_statistics(
    x: Tensor,
    center: Tensor,
    valid: Tensor | None,
    weight: Tensor | None,
    r: Tensor | None,
    table: Tensor,
    eps: float,
    group: Any,
) -> Tensor:
    """Zero, with the derivatives that the output has by way of the joined batch's statistics.

    `x` is float64. `center` is the mean as the kernels round it, since their sums are about that.
    `r` is batch renormalization's factor.
    """
    count, mean, variance = table.reshape(3, 1, -1, *[1] * (x.dim() - 2))
    deviation = x - center if valid is None else (x - center).masked_fill(~valid, 0)
    dims = [0, *range(2, x.dim())]
    local = torch.stack([(deviation**power).sum(dims, keepdim=True) for power in (1, 2)])
    known = torch.stack([mean - center, variance + (mean - center).square()])
    offset, mean_square = Summed.apply(local / count.clamp(min=1), known, group)
    scale = torch.rsqrt(mean_square - offset.square() + eps)
    # Their gradients are the two sums that backward sends.
    coefficients = torch.stack([-offset * scale, scale])
    change = coefficients - coefficients.detach()
    change = change if r is None else change * r
    if weight is not None:
        change = change * Summed.apply(weight / dist.get_world_size(group), weight.detach(), group)
    shift, scale = Shared.apply(change, group)
    return deviation * scale + shift
