"""What a call does around the normalization: padding, residual, activation, dropout and layout."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from bn_ext._spec.activations import activate
from bn_ext._spec.call import Call
from bn_ext._spec.layout import as_output, keeps_channels_last
from bn_ext._torch import modes


def surround(
    normalize: Callable[[Tensor], Tensor],
    input: Tensor,
    residual: Tensor | None,
    call: Call,
    is_stocks: bool = False,
) -> Tensor:
    """The call's output. `normalize` gets the channels in dimension 1, and zeros for padding.

    `is_stocks` says that it is stock's operator, whose output has the right dtype and layout.
    """
    x = input if call.channel_dim == 1 else input.movedim(-1, 1)
    valid = valid_positions(x, call)
    if valid is not None:
        x = x.masked_fill(~valid, 0)
    y = normalize(F.relu(x) if call.activation == "relu_first" else x)
    if residual is not None:
        y = y + (residual if call.channel_dim == 1 else residual.movedim(-1, 1))
    # Every activation maps 0 to 0, and masking first keeps NaN out of its derivative.
    if valid is not None:
        y = y.masked_fill(~valid, 0)
    y = activate(y, call.activation, call.negative_slope)
    y = y if call.channel_dim == 1 else y.movedim(1, -1)
    if call.dropout:
        y = F.dropout(y, call.dropout)
    if is_stocks and residual is None and valid is None and call.channel_dim == 1:
        # A traced batch norm keeps the strides of a transposed input, unlike the one that runs.
        is_transposed = y.dim() <= 3 and modes.is_recording_graph() and not y.is_contiguous()
        return y.contiguous() if is_transposed else y
    channels_last = keeps_channels_last(input, call.channel_dim)
    return as_output(y.to(input.dtype), channels_last, exactly=not is_stocks)


def valid_positions(x: Tensor, call: Call) -> Tensor | None:
    """A mask that broadcasts to `x`, whose channels are in dimension 1. None without padding."""
    mask, lengths = call.mask, call.lengths
    if lengths is not None:
        if x.dim() == 2:
            mask = lengths > 0
        else:
            mask = torch.arange(x.shape[2], device=x.device) < lengths.unsqueeze(1)
    return None if mask is None else mask.unsqueeze(1)
