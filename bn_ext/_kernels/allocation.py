"""Allocates the results of a call in Python, as csrc/binding/results.cpp does for eager calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bn_ext._spec.call import Call, ghost_batch_count
from bn_ext._spec.layout import keeps_channels_last

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def new_output(input: Tensor, call: Call) -> Tensor:
    keeps = keeps_channels_last(input, call.channel_dim)
    layout = _CHANNELS_LAST[input.dim()] if keeps else torch.contiguous_format
    return torch.empty_like(input, memory_format=layout)


def new_statistics(input: Tensor, call: Call) -> Tensor:
    """An empty table of statistics. bn_ext/_C.pyi describes its groups."""
    groups = ghost_batch_count(input.shape[0], call)
    groups *= 2 if call.training and call.renorm is not None else 1
    groups += int(call.activation is not None or not call.training)
    return input.new_empty(groups, 3, input.shape[call.channel_dim], dtype=torch.float64)


def new_gradient_sums(statistics: Tensor) -> Tensor:
    return statistics.new_empty(1, 2, statistics.shape[2])


def new_gradients(
    input: Tensor,
    weight: Tensor | None,
    call: Call,
    needed: Sequence[bool],
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """The `needed` gradients of the input, the weight, the bias and the residual, unfilled."""

    def like_input() -> Tensor:
        # A transposed input gets a transposed gradient, since its producer works in that layout.
        keeps_strides = input.dim() <= 3 and not input.is_contiguous()
        return torch.empty_like(input) if keeps_strides else new_output(input, call)

    channels = input.shape[call.channel_dim]
    return (
        like_input() if needed[0] else None,
        weight.new_empty(channels) if needed[1] and weight is not None else None,
        input.new_empty(channels, dtype=bias_dtype) if needed[2] else None,
        like_input() if needed[3] else None,
    )


def in_their_places(found: Sequence[Any], needed: Sequence[bool]) -> tuple[Any, ...]:
    """The four gradients, from a list that leaves out those that are not needed."""
    remaining = iter(found)
    return tuple([next(remaining) if need else None for need in needed[:4]])
