"""A call as PyTorch's own operator, which exporters know. TorchScript compiles this file."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bn_ext._spec.call import Call


def can_express(call: Call) -> bool:
    """Whether the operator has these statistics. Padding, activation and residual go around it."""
    is_padded = call.mask is not None or call.lengths is not None
    varies = is_padded or call.ghost_batch_size is not None or call.allow_single_element
    return not (call.training and (varies or call.renorm is not None))


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, call: Call, is_repeat: bool = False
) -> Tensor:
    """`x` has its channels in dimension 1."""
    if call.training and not call.update:
        return F.batch_norm(x, None, None, weight, bias, True, 0.0, call.eps)
    counter, momentum = call.num_batches_tracked, call.momentum
    if call.training and counter is not None:
        counter.add_(0 if is_repeat else 1)
        if momentum is None:
            momentum = 1.0 / float(counter)
    factor = 0.0 if momentum is None or is_repeat else momentum
    mean, var = call.running_mean, call.running_var
    weight, bias = beside_buffers(weight, mean), beside_buffers(bias, mean)
    return F.batch_norm(x, mean, var, weight, bias, call.training, factor, call.eps)


def beside_buffers(parameter: Tensor | None, buffer: Tensor | None) -> Tensor | None:
    """The operator wants one dtype for both, and narrowing a variance could overflow."""
    if parameter is None or buffer is None:
        return parameter
    is_half = parameter.dtype == torch.float16 or parameter.dtype == torch.bfloat16
    return parameter.float() if is_half and buffer.dtype == torch.float32 else parameter
