"""Decides which calls the kernels take. Outside `inductor`, torch's private names are only here.

`obstacle` looks at the surroundings of a call. The binding then checks each argument as it reads
it, and raises `Refusal` before it writes anything. Either sends the call to `reference`.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, strided
from torch._C import (
    _are_functorch_transforms_active,
    _current_graph_task_id,
    _get_tracing_state,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from . import native

StockBatchNorm = _BatchNorm
outside_compiled_graphs = torch._disable_dynamo

_PLAIN_TYPES = (Tensor, nn.Parameter)


def obstacle(input: Tensor) -> str | None:
    """Why the kernels cannot take an eager call, or None. It runs on every call."""
    if type(input) not in _PLAIN_TYPES:
        return f"the input is a {type(input).__name__}, not a plain tensor"
    if _are_functorch_transforms_active():
        return "a torch.func transform is active"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is active"
    if _len_torch_dispatch_stack():
        return "a dispatch mode is active"
    if _get_tracing_state():
        return "torch.jit.trace is recording"
    # torch.set_default_device is a function mode too, but has no bearing on the result.
    if _is_torch_function_mode_enabled() and not all(
        isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack()
    ):
        return "a torch function mode is active"
    if input.layout is not strided:
        return f"the input has layout {input.layout}"
    return None if input.is_cpu else _device_obstacle(input.device)


def _is_exporting() -> bool:
    # In torch 2.11 the public function also says yes under torch.compile.
    return torch.compiler._is_exporting_flag


def can_record(input: Tensor, *others: Tensor | None) -> bool:
    """Whether Dynamo may put one of our operators in its graph."""
    if _is_exporting() or _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    given = [input, *(each for each in others if each is not None)]
    return all(type(each) in _PLAIN_TYPES for each in given)


def compiles_to_kernels(input: Tensor, training: bool) -> bool:
    """Whether that operator then stands for the kernels, and not for `reference`."""
    has_kernels = input.is_cpu or (input.is_cuda and _HAS_CUDA_KERNELS)
    # The compiler fuses inference into its neighbours, which beats a pass of its own.
    return has_kernels and (training or torch.is_grad_enabled())


_HAS_CUDA_KERNELS = bool(native.module.cuda_architectures) and torch.version.hip is None


@functools.cache
def _device_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip is not None:
        return f"there are no kernels for {device.type} tensors"
    if not _HAS_CUDA_KERNELS:
        return _warn_once("bn_ext was built without CUDA", "with nvcc on PATH and BN_EXT_CUDA=1")
    major, minor = torch.cuda.get_device_capability(device)
    if not runs_on(native.module.cuda_architectures, (major, minor)):
        remedy = f"with TORCH_CUDA_ARCH_LIST={major}.{minor} (7.5 is the oldest that works)"
        return _warn_once("bn_ext was not built for this GPU", remedy)
    return None


def runs_on(architectures: str, card: tuple[int, int]) -> bool:
    """Machine code runs on later cards of its generation, and PTX on all later cards."""
    for entry in architectures.split():
        built = int(entry.split(".")[0]), int(entry.split(".")[1][0])
        if built <= card and (built[0] == card[0] or entry.endswith("+PTX")):
            return True
    return False


@functools.cache
def _warn_once(cause: str, remedy: str) -> str:
    warnings.warn(
        f"{cause}, so CUDA tensors go through PyTorch's slower operators. Reinstall it {remedy}.",
        stacklevel=2,
    )
    return cause


def must_emit_stock_operator() -> bool:
    """Whether a graph is being recorded for tools that look for PyTorch's own batch norm."""
    if torch.compiler.is_dynamo_compiling():
        return _is_exporting() or _are_functorch_transforms_active()
    return _is_exporting() or torch.jit.is_tracing()


def can_read_values() -> bool:
    """Whether looking into a tensor would escape no tracer or transform."""
    return not (_are_functorch_transforms_active() or _len_torch_dispatch_stack())


def is_recomputing() -> bool:
    """Whether this forward runs inside a backward, as activation checkpointing makes it."""
    return _current_graph_task_id() != -1


def assign_buffer(buffer: Tensor, value: Tensor) -> None:
    """Writes a buffer in place, even one that a torch.func transform has only captured."""
    if (
        torch.compiler.is_compiling()
        or not _are_functorch_transforms_active()
        or is_functorch_wrapped_tensor(buffer)
    ):
        buffer.copy_(value)
        return
    with torch._C._DisableFuncTorch():
        value = torch.func.debug_unwrap(value)
        if value.shape != buffer.shape:
            raise RuntimeError(
                "Batch norm under vmap cannot update running statistics that are not batched. "
                "Use evaluation mode or track_running_stats=False, or batch the buffers too."
            )
        buffer.copy_(value)


def lean_apply(function: Any) -> Callable[..., Tensor]:
    """`function.apply` without the Python wrapper, whose only job is torch.func."""
    return super(torch.autograd.Function, function).apply


def layer_tensors(layer: Any) -> tuple[Any, Any, Any, Any, Any]:
    """Weight, bias and the three buffers, read without the slow `Module.__getattr__`."""
    parameters, buffers = layer._parameters, layer._buffers
    try:
        return (
            parameters["weight"],
            parameters["bias"],
            buffers["running_mean"],
            buffers["running_var"],
            buffers["num_batches_tracked"],
        )
    # Pruning, parametrization and FSDP move tensors out of these dictionaries.
    except KeyError:
        statistics = layer.running_mean, layer.running_var, layer.num_batches_tracked
        return layer.weight, layer.bias, *statistics


def is_called_by_stock_sync_converter() -> bool:
    """Whether that is what called the caller."""
    converter = nn.SyncBatchNorm.convert_sync_batchnorm.__code__
    return not torch.compiler.is_dynamo_compiling() and sys._getframe(2).f_code is converter


def has_call_hooks(module: nn.Module) -> bool:
    """Whether some hook sees what the module's forward takes or gives."""
    return bool(module._forward_pre_hooks) or has_output_hooks(module)


def has_output_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)
