"""The errors for bad arguments. Calls that the kernels take eagerly never come here."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bn_ext._reference import stock
from bn_ext._spec.call import Call, ghost_batch_count
from bn_ext._spec.layout import mask_shape
from bn_ext._torch import state

HALF_DTYPES = (torch.float16, torch.bfloat16)
_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)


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


def _longest(input: Tensor, call: Call) -> int:
    return mask_shape(input, call.channel_dim)[1] if input.dim() == 3 else 1


def check_length_range(input: Tensor, call: Call) -> None:
    """Only on the CPU. A GPU clamps the lengths, since looking would mean waiting for it."""
    lengths = call.lengths
    if lengths is None or not lengths.is_cpu:
        return
    if torch.jit.is_scripting():
        _check_each_length(lengths, _longest(input, call))
    else:
        _check_range_in_python(input, lengths, call)


def _check_range_in_python(input: Tensor, lengths: Tensor, call: Call) -> None:
    if (values := state.readable(lengths)) is not None:
        with state.without_transforms(), state.hidden_from_dispatch_modes():
            _check_each_length(values, _longest(input, call))
    else:
        in_range = (lengths >= 0) & (lengths <= _longest(input, call))
        state.assert_in_graph(in_range.all(), "lengths must lie between 0 and the input's length")


def _check_each_length(lengths: Tensor, longest: int) -> None:
    values: list[int] = lengths.flatten().tolist()
    for length in values:
        if length < 0 or length > longest:
            raise ValueError(f"lengths must lie between 0 and {longest}, but one is {length}")


def with_traceable_range_check(input: Tensor, call: Call) -> Call:
    """A trace keeps no assertion, but it keeps a look-up, which fails out of range."""
    if call.lengths is None or not call.lengths.is_cpu:
        return call
    allowed = torch.arange(_longest(input, call) + 1, device="cpu")
    return call._replace(lengths=allowed.index_select(0, call.lengths))


def is_ordinary(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, call: Call, synchronized: bool
) -> bool:
    """Whether the arguments that stock has too are as batch norm expects them."""
    if input.dim() < 2 or input.dtype not in _DTYPES or input.layout != torch.strided:
        return False
    parameters = [each for each in (weight, bias) if each is not None]
    buffers = [each for each in (call.running_mean, call.running_var) if each is not None]
    channels = input.shape[call.channel_dim]
    dtypes = (input.dtype, torch.float32) if input.dtype in HALF_DTYPES else (input.dtype,)
    return (
        (call.eps > 0 or (call.eps == 0 and call.frozen))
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
    if call.training and call.renorm is not None and call.running_mean is None:
        raise ValueError("renorm needs running statistics")
    if input.dim() >= 2 and call.ghost_batch_size is not None:
        input = input[input.shape[0] - _last_ghost_batch_size(input, call) :]
    if input.dim() >= 2 and call.channel_dim == -1:
        input = input.movedim(-1, 1)
    mean, var = (
        each.clone() if isinstance(each, Tensor) else each
        for each in (call.running_mean, call.running_var)
    )
    if input.dtype in HALF_DTYPES and all(isinstance(each, Tensor) for each in (weight, mean)):
        weight, bias = stock.beside_buffers(weight, mean), stock.beside_buffers(bias, mean)
    F.batch_norm(input, mean, var, weight, bias, call.training, 0.1, call.eps)
