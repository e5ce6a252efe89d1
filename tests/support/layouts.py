"""The same values, laid out in memory as users have them."""

import torch


def _inside(tensor, shape, index):
    """A view into a larger tensor of NaN, so that a stray read shows."""
    fill = float("nan") if tensor.is_floating_point() else 1
    return tensor.new_full(shape, fill)[index].view_as(tensor).copy_(tensor)


def transposed(tensor):
    first = 1 if tensor.dim() > 2 else 0
    return tensor.movedim(first, -1).contiguous().movedim(-1, first)


def time_major(tensor):
    return tensor.movedim(-1, 0).contiguous().movedim(0, -1)


def sliced(tensor):
    shape = [size + 3 for size in tensor.shape]
    return _inside(tensor, shape, tuple(slice(1, -2) for _ in shape))


def stepped(tensor):
    return _inside(tensor, [*tensor.shape[:-1], 2 * tensor.shape[-1]], (..., slice(None, None, 2)))


def misaligned(tensor):
    return _inside(tensor, [tensor.numel() + 2], slice(1, -1))


LAYOUTS = {
    "contiguous": torch.Tensor.contiguous,
    "transposed": transposed,
    "time_major": time_major,
    "sliced": sliced,
    "sliced_transposed": lambda tensor: sliced(tensor.movedim(0, -1)).movedim(-1, 0),
    "stepped": stepped,
    "misaligned": misaligned,
}
