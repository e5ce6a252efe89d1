"""Jagged tensors, and tensors inside containers."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate


def leaves(values: Any) -> list[Any]:
    """Everything in nested tuples, lists and dictionaries."""
    found: list[Any] = []
    map_aggregate(values, found.append)
    return found


def ragged_dim(jagged: Any) -> int | None:
    return getattr(jagged, "_ragged_idx", None)


def jagged_like(jagged: Any, values: Tensor) -> Tensor:
    """A jagged tensor with these values, and the offsets of another."""
    # Attention reads the cached lengths, and would otherwise wait for the device to get them.
    return torch.nested.nested_tensor_from_jagged(
        values,
        jagged.offsets(),
        jagged.lengths(),
        min_seqlen=getattr(jagged, "_maybe_min_seqlen", None),
        max_seqlen=getattr(jagged, "_maybe_max_seqlen", None),
    )
