"""The errors for bad arguments. Calls that the kernels take eagerly never come here."""

import torch
from torch import Tensor

from bn_ext._spec.call import Call, ghost_batch_count, is_padded
from bn_ext._spec.layout import mask_shape
from bn_ext._torch import compiler, modes

HALF_DTYPES = (torch.float16, torch.bfloat16)
DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)


def check_extras(input: Tensor, residual: Tensor | None, call: Call) -> None:
    if call.mask is not None and call.lengths is not None:
        raise ValueError("give either a mask or lengths, not both")
    if call.mask is not None:
        if isinstance(call.mask, Tensor) and call.mask.shape == input.shape:
            raise ValueError(
                f"mask must have shape {tuple(mask_shape(input, call.channel_dim))}, with no entry "
                "for each channel: a position is padding in all channels or in none"
            )
        _check_like("mask", call.mask, mask_shape(input, call.channel_dim), torch.bool, input)
    if call.lengths is not None:
        if input.dim() > 3:
            raise ValueError(f"lengths need 2D or 3D input (got {input.dim()}D); use a mask")
        _check_like("lengths", call.lengths, list(input.shape[:1]), torch.int64, input)
    if residual is not None:
        _check_like("residual", residual, list(input.shape), input.dtype, input)


def _check_like(
    name: str, tensor: Tensor, shape: list[int], dtype: torch.dtype, input: Tensor
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if list(tensor.shape) != shape:
        raise ValueError(
            f"{name} must have shape {tuple(shape)} for input of shape {tuple(input.shape)}, "
            f"not {tuple(tensor.shape)}"
        )
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must have dtype {dtype}, not {tensor.dtype}")
    if tensor.device != input.device:
        raise ValueError(f"{name} must be on device {input.device}, not {tensor.device}")


def check_length_range(input: Tensor, call: Call) -> None:
    """Checks the lengths on the CPU. A GPU clamps them, since looking would mean waiting for it."""
    if call.lengths is None or not call.lengths.is_cpu:
        return
    longest = mask_shape(input, call.channel_dim)[1] if input.dim() == 3 else 1
    if (values := modes.readable(call.lengths)) is None:
        in_range = ((call.lengths >= 0) & (call.lengths <= longest)).all()
        compiler.assert_in_graph(in_range, "lengths must lie between 0 and the input's length")
        return
    with modes.without_transforms(), modes.hidden_from_dispatch_modes():
        for length in values.flatten().tolist():
            if not 0 <= length <= longest:
                raise ValueError(f"lengths must lie between 0 and {longest}, but one is {length}")


def is_ordinary(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, call: Call, synchronized: bool
) -> bool:
    """Whether the arguments that stock has too are as batch norm expects them."""
    if input.dim() < 2 or input.dtype not in DTYPES or input.layout != torch.strided:
        return False
    parameters = [each for each in (weight, bias) if each is not None]
    buffers = [each for each in (call.running_mean, call.running_var) if each is not None]
    channels = input.shape[call.channel_dim]
    dtypes = (input.dtype, torch.float32) if input.dtype in HALF_DTYPES else (input.dtype,)
    return (
        (call.eps > 0 or (call.eps == 0 and not call.training))
        and channels > 0
        and (len(buffers) == 2 or (call.training and not buffers and call.renorm is None))
        and all(
            isinstance(each, Tensor)
            and each.shape == (channels,)
            and each.device == input.device
            and each.dtype in dtypes
            for each in parameters + buffers
        )
        and all(each.dtype == kind[0].dtype for kind in (parameters, buffers) for each in kind)
        and all(a.dtype.itemsize <= b.dtype.itemsize for a in parameters for b in buffers)
        and (synchronized or not _ends_in_forbidden_single(input, call))
    )


def _ends_in_forbidden_single(input: Tensor, call: Call) -> bool:
    if not call.training or is_padded(call):
        return False
    if call.allow_single_element and call.running_mean is not None:
        return False
    return last_ghost_batch_size(input, call) * input.numel() == max(
        input.shape[0] * input.shape[call.channel_dim], 1
    )


def last_ghost_batch_size(input: Tensor, call: Call) -> int:
    samples = input.shape[0]
    count = ghost_batch_count(samples, call)
    return samples - (count - 1) * ((samples + count - 1) // count)
