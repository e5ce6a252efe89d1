"""What keeps a call from the kernels, as far as Python can tell.

The native module checks each argument again as it reads it, and raises `Refusal`.
"""

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from bn_ext._kernels.devices import device_obstacle
from bn_ext._spec.call import Call
from bn_ext._torch import names, state

PLAIN_TYPES = (Tensor, nn.Parameter)


def obstacle(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, call: Call
) -> str | None:
    """Why the kernels cannot take an eager call, or None."""
    if names.MISSING:
        return names.lack_of(names.MISSING)
    if type(input) not in PLAIN_TYPES:
        return f"the input is a {type(input).__name__}, not a plain tensor"
    given = [each for each in (input, weight, bias, residual, *call) if isinstance(each, Tensor)]
    for tensor in given:
        if type(tensor) not in PLAIN_TYPES:
            return f"an argument is a {type(tensor).__name__}, not a plain tensor"
    if state.is_transforming():
        return "a torch.func transform is active"
    if state.has_dual_level() and _has_tangent(given):
        return "an argument has a tangent for forward-mode differentiation"
    if torch.jit.is_tracing():
        return "torch.jit.trace is recording"
    if state.is_exporting():
        return "torch.export is recording"
    if input.layout is not torch.strided:
        return f"the input has layout {input.layout}"
    return device_obstacle(input.device)


def _has_tangent(tensors: list[Tensor]) -> bool:
    # Selective checkpointing must see the same operators with and without a dual level.
    with state.hidden_from_dispatch_modes():
        return any(unpack_dual(each).tangent is not None for each in tensors)


def needs_gradient(*operands: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(each, Tensor) and each.requires_grad for each in operands
    )


def refuse_inference_tensors(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, call: Call
) -> None:
    """Autograd refuses to save them, but only after forward has updated the buffers."""
    saved = [input, weight, call.mask, call.lengths, *([bias, residual] if call.activation else [])]
    if needs_gradient(input, weight, bias, residual) and any(
        isinstance(each, Tensor) and each.is_inference() for each in saved
    ):
        raise RuntimeError(
            "Inference tensors cannot be saved for backward. Clone the tensor outside of "
            "inference mode, or call the layer under torch.no_grad()."
        )
