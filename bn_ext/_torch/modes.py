"""What is watching torch's operators: modes, torch.func transforms and tracers."""

import concurrent.futures
import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from bn_ext._torch.names import KERNELS, MODES, TRANSFORMS

dispatch_mode_count = KERNELS.find("torch._C:_len_torch_dispatch_stack", lambda: 1)
has_function_mode = KERNELS.find("torch._C:_is_torch_function_mode_enabled", lambda: True)
is_transforming = KERNELS.find("torch._C:_are_functorch_transforms_active", lambda: True)
# Its value changes, so `has_dual_level` reads it each time.
KERNELS.find("torch.autograd.forward_ad:_current_level")

_DISPATCH = "torch.utils._python_dispatch"
_dispatch_modes = MODES.find(f"{_DISPATCH}:_get_current_dispatch_mode_stack", list)
hidden_from_dispatch_modes = MODES.find(
    f"{_DISPATCH}:_disable_current_modes", contextlib.nullcontext
)
# It needs to see no norm, and fails on an operator that may write an optional tensor.
_AllowMutationMode = MODES.find("torch.autograd.graph:_CloneArgBeforeMutateMode", ())
_function_modes = MODES.find("torch.overrides:_get_current_function_mode_stack", lambda: [None])
_DefaultDeviceMode = MODES.find("torch.utils._device:DeviceContext", ())

without_transforms = TRANSFORMS.find("torch._C:_DisableFuncTorch", contextlib.nullcontext)

# In torch 2.11 the public function also says yes under torch.compile.
is_exporting = (
    (lambda: torch.compiler._is_exporting_flag)  # type: ignore[attr-defined]
    if torch.__version__ < "2.12.0.dev0"
    else torch.compiler.is_exporting
)
# Only an older torch has TorchScript, and so a tracer to ask about.
is_jit_tracing = torch.jit.is_tracing if hasattr(torch.jit, "trace") else None


class TransparentMode(TorchFunctionMode):
    """A function mode of our own, which has no need to see a norm as an operator."""


class Intercepting(TransparentMode):
    """Inside the block, calls of `function` go to `replacement`."""

    def __init__(self, function: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        super().__init__()
        self.function, self.replacement = function, replacement

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return (self.replacement if func is self.function else func)(*args, **kwargs or {})


def is_mode_watching() -> bool:
    """Whether a dispatch mode or a function mode expects to see the call as an operator."""
    if dispatch_mode_count() and [type(each) for each in _dispatch_modes()] != [_AllowMutationMode]:
        return True
    return has_function_mode() and not all(
        isinstance(mode, (TransparentMode, _DefaultDeviceMode)) for mode in _function_modes()
    )


def is_active(function_mode: Any) -> bool:
    return has_function_mode() and function_mode in _function_modes()


def is_mode_tracing() -> bool:
    """Whether one of the compiler's own dispatch modes is active, as in make_fx."""
    return any(mode.is_infra_mode() for mode in _dispatch_modes())


def is_recording_graph() -> bool:
    """Whether any of torch's tracers is running, so that tensors have no values."""
    return torch.compiler.is_compiling() or is_mode_tracing()


def has_dual_level() -> bool:
    return forward_ad._current_level >= 0


def readable(tensor: Tensor) -> Tensor | None:
    """The plain tensor that holds the values, or None if a tracer would miss their being read."""
    if is_recording_graph():
        return None
    tensor = torch.func.debug_unwrap(tensor)
    return tensor if type(tensor) is Tensor else None


def write_buffer(write: Callable[[Tensor, Any], Any], buffer: Tensor, value: Any) -> None:
    """Calls `write(buffer, value)`, also for a buffer that a torch.func transform has captured."""
    is_wrapped = torch.compiler.is_compiling() or not is_transforming()
    if is_wrapped or torch.func.debug_unwrap(buffer, recurse=False) is not buffer:
        write(buffer, value)
        return
    with without_transforms():
        if isinstance(value, Tensor):
            value = torch.func.debug_unwrap(value)
            if value.shape != buffer.shape:
                raise RuntimeError(
                    "Batch norm under vmap cannot update running statistics that are not batched. "
                    "Use evaluation mode or track_running_stats=False, or batch the buffers too."
                )
        write(buffer, value)


def unwatched[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls `function` on a new thread, where no mode, tracer, autocast or hook is active."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()
