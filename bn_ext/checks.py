"""The errors for bad arguments. Calls that the kernels take eagerly never come here."""

import numbers

import torch
import torch.nn.functional as F
from torch import Tensor

from .call import Call, ghost_batch_count
from .layout import mask_shape

ACTIVATIONS = ("relu", "relu6", "leaky_relu", "silu", "gelu", "relu_first")
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_DTYPES = (*_HALF_DTYPES, torch.float32, torch.float64)


def check_options(activation: str | None, channel_dim: int, ghost_batch_size: int | None) -> None:
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(f"activation must be None or one of {ACTIVATIONS}, not {activation!r}")
    if channel_dim not in (1, -1):
        raise ValueError(f"channel_dim must be 1 or -1, not {channel_dim!r}")
    if ghost_batch_size is not None and (
        not isinstance(ghost_batch_size, numbers.Integral) or ghost_batch_size < 2
    ):
        raise ValueError(f"ghost_batch_size must be an integer from 2, not {ghost_batch_size!r}")


def check_synchronizable(ghost_batch_size: int | None) -> None:
    if ghost_batch_size is not None:
        raise ValueError("ghost batches are local to a process, so they cannot be synchronized")


def check_extras(input: Tensor, residual: Tensor | None, call: Call) -> None:
    check_options(call.activation, call.channel_dim, call.ghost_batch_size)
    if call.mask is not None and call.lengths is not None:
        raise ValueError("give either a mask or lengths, not both")
    if call.mask is not None:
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
    """Only where looking is free: the lengths are a real tensor on the CPU."""
    lengths = call.lengths
    if type(lengths) is not Tensor or not lengths.is_cpu:
        return
    longest = mask_shape(input, call.channel_dim)[1] if input.dim() == 3 else 1
    for length in lengths.tolist():
        if not 0 <= length <= longest:
            raise ValueError(f"lengths must lie between 0 and {longest}, but one is {length}")


def is_ordinary(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, call: Call, synchronized: bool
) -> bool:
    """Whether the arguments that stock has too are as batch norm expects them."""
    if input.dim() < 2 or input.dtype not in _DTYPES or input.layout != torch.strided:
        return False
    buffers = [each for each in (call.running_mean, call.running_var) if each is not None]
    given = [each for each in (weight, bias) if each is not None] + buffers
    channels = input.shape[call.channel_dim]
    dtypes = (input.dtype, torch.float32) if input.dtype in _HALF_DTYPES else (input.dtype,)
    return (
        call.eps > 0
        and channels > 0
        and (len(buffers) == 2 or (call.training and not buffers))
        and all(
            isinstance(each, Tensor)
            and each.shape == (channels,)
            and each.device == input.device
            and each.dtype in dtypes
            and each.dtype == given[0].dtype
            for each in given
        )
        and (synchronized or not _ends_in_forbidden_single(input, call))
    )


def _ends_in_forbidden_single(input: Tensor, call: Call) -> bool:
    if not call.training or call.mask is not None or call.lengths is not None:
        return False
    if call.allow_single_element and call.running_mean is not None:
        return False
    return _last_ghost_batch_size(input, call) * input.numel() == max(
        input.shape[0] * input.shape[call.channel_dim], 1
    )


def _last_ghost_batch_size(input: Tensor, call: Call) -> int:
    samples = input.shape[0]
    count = ghost_batch_count(samples, call)
    return samples - (count - 1) * ((samples + count - 1) // count)


def ask_stock(input: Tensor, weight: Tensor | None, bias: Tensor | None, call: Call) -> None:
    """Lets stock raise its own error, on copies of the buffers. A few odd calls it accepts."""
    if input.dim() >= 2 and call.ghost_batch_size is not None:
        input = input[input.shape[0] - _last_ghost_batch_size(input, call) :]
    if input.dim() >= 2 and call.channel_dim == -1:
        input = input.movedim(-1, 1)
    mean, var = (
        each.clone() if isinstance(each, Tensor) else each
        for each in (call.running_mean, call.running_var)
    )
    F.batch_norm(input, mean, var, weight, bias, call.training, 0.1, call.eps)
