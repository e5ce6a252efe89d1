"""The layouts and shapes that follow from the input's."""

from torch import Tensor


def keeps_channels_last(input: Tensor, channel_dim: int) -> bool:
    """Whether the output is channels-last, by stock's rule. 2-D and 3-D output never is."""
    if input.dim() not in (4, 5) or channel_dim != 1:
        return False
    moved = input.movedim(1, -1)
    # An empty tensor counts as contiguous in every layout.
    if input.numel() != 0 and (input.is_contiguous() or moved.is_contiguous()):
        return not input.is_contiguous()
    # With gaps, each dimension must still step over all of those inside it.
    in_order, inside = True, 1
    for dim in range(input.dim() - 1, 0, -1):
        in_order = in_order and moved.stride(dim) >= inside
        inside = moved.stride(dim) * moved.size(dim)
    return in_order and moved.stride(0) >= inside and inside != input.stride(1)


def as_output(y: Tensor, channels_last: bool, exactly: bool) -> Tensor:
    """`y` laid out as an output.

    `exactly` also sets the strides of dimensions of size 1, from which a convolution chooses the
    layout of its own output.
    """
    y = (y.movedim(1, -1) if channels_last else y).contiguous()
    y = y.flatten().view(y.shape) if exactly else y
    return y.movedim(-1, 1) if channels_last else y


def mask_shape(input: Tensor, channel_dim: int) -> list[int]:
    shape = list(input.shape)
    return shape[:-1] if channel_dim == -1 else shape[:1] + shape[2:]
