"""A jagged nested tensor is normalized as its dense values, which hold all its rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bn_ext._spec.call import Call, ghost_batch_count
from bn_ext._torch import tensors


def run_on_values(
    run: Callable[..., Tensor],
    input: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Any,
    call: Call,
    group: Any,
) -> Tensor:
    """Normalizes jagged input with `run`, which takes dense input. The offsets stay the same."""
    ragged_dim = tensors.ragged_dim(input)
    is_transposed = (ragged_dim, call.channel_dim, input.dim()) == (2, 1, 3)
    if (ragged_dim, call.channel_dim) != (1, -1) and not is_transposed:
        raise ValueError(
            "jagged input must have shape (N, ragged, C) with channel_dim=-1, or be that transposed"
        )
    if call.lengths is not None:
        raise ValueError("jagged input has lengths of its own")
    if is_transposed:
        residual = None if residual is None else residual.transpose(1, 2)
        call = call._replace(channel_dim=-1)
        input = input.transpose(1, 2)

    values = input.values()
    residual = None if residual is None else _values_beside(input, residual, "residual")
    mask = None if call.mask is None else _values_beside(input, call.mask, "mask")
    if input.lengths() is not None:
        inside = _rows_inside(input.offsets(), input.lengths(), values)
        mask = inside if mask is None else mask * inside.view(-1, *[1] * (mask.dim() - 1))
    # Ghost batches are counted in samples, and here a sample is many rows.
    whole = call._replace(mask=mask, ghost_batch_size=None)
    pieces = ghost_batch_count(input.shape[0], call)
    if pieces == 1:
        output = run(values, weight, bias, residual, whole, group)
    else:
        cuts = input.offsets()[:-1][:: -(-input.shape[0] // pieces)][1:].tolist()
        parts = [
            [None] * pieces if each is None else each.tensor_split(cuts)
            for each in (values, residual, mask)
        ]
        output = torch.cat(
            [
                run(x, weight, bias, own_residual, whole._replace(mask=own_mask), group)
                for x, own_residual, own_mask in zip(*parts, strict=True)
            ]
        )
    output = tensors.jagged_like(input, output)
    return output.transpose(1, 2) if is_transposed else output


def _values_beside(input: Tensor, other: Any, name: str) -> Tensor:
    is_jagged = isinstance(other, Tensor) and other.layout == torch.jagged
    if not is_jagged or other.shape[1] != input.shape[1]:
        raise ValueError(f"{name} must be jagged, with the input's own offsets")
    return other.values()


def _rows_inside(offsets: Tensor, lengths: Tensor, values: Tensor) -> Tensor:
    """A mask of the rows that belong to a sequence. A narrowed jagged tensor has others."""
    starts = offsets[: len(lengths)]
    steps = torch.zeros(len(values) + 1, dtype=torch.int64, device=values.device)
    ones = torch.ones_like(starts, dtype=torch.int64)
    steps = steps.index_add(0, starts, ones).index_add(0, starts + lengths, -ones)
    return (steps.cumsum(0)[:-1] > 0).view(-1, *[1] * (values.dim() - 2))
