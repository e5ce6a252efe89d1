"""What torch is doing around a call: modes, transforms, tracers and autograd."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _current_graph_task_id,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

FOR_THE_NATIVE_MODULE = {
    "alarms": (
        _len_torch_dispatch_stack,
        _is_torch_function_mode_enabled,
        _are_functorch_transforms_active,
        _is_tracing,
    ),
    "forward_ad": forward_ad,
    "current_graph_task_id": _current_graph_task_id,
    "saved_tensor_hooks": torch._C._autograd._top_saved_tensors_default_hooks,
    # What Inductor's code allocates with. It goes past the dispatcher.
    "empty_strided_cpu": torch._C._dynamo.guards._empty_strided_cpu,  # type: ignore[attr-defined]
}

outside_compiled_graphs = torch._disable_dynamo
hidden_from_dispatch_modes = _disable_current_modes
flatten = _pytree.tree_leaves
map_tensors = functools.partial(_pytree.tree_map_only, Tensor)
without_function_modes = torch._C.DisableTorchFunction
after_backward = torch.autograd.Variable._execution_engine.queue_callback
is_transforming = _are_functorch_transforms_active
# The number of the backward that is running, or -1.
backward_number = _current_graph_task_id
# Raises a RuntimeError when the graph runs, unless the tensor is true.
assert_in_graph = torch._assert_async

# Function modes that have no bearing on a norm. torch.set_default_device is one.
HARMLESS_MODES: list[type] = [DeviceContext]


def is_mode_watching() -> bool:
    """Whether a dispatch mode or a function mode expects to see the call."""
    if _len_torch_dispatch_stack():
        return True
    return _is_torch_function_mode_enabled() and any(
        type(mode) not in HARMLESS_MODES for mode in _get_current_function_mode_stack()
    )


def is_mode_tracing() -> bool:
    """Whether one of the compiler's own dispatch modes is active, as in make_fx."""
    return any(mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack())


def version_of(tensor: Tensor) -> int:
    return tensor._version


def has_dual_level() -> bool:
    return forward_ad._current_level >= 0


def is_exporting() -> bool:
    # In torch 2.11 the public function also says yes under torch.compile.
    return torch.compiler._is_exporting_flag


def must_emit_stock_operator() -> bool:
    """Whether a graph is being recorded for tools that look for PyTorch's own batch norm."""
    if torch.compiler.is_dynamo_compiling():
        return is_exporting() or _are_functorch_transforms_active()
    return is_exporting() or torch.jit.is_tracing()


def readable(tensor: Tensor) -> Tensor | None:
    """The plain tensor that holds the values, unless reading them would escape a tracer."""
    if torch.compiler.is_compiling() or is_mode_tracing():
        return None
    tensor = torch.func.debug_unwrap(tensor)
    return tensor if type(tensor) is Tensor else None


def without_transforms() -> Any:
    return torch._C._DisableFuncTorch()


def write_buffer(write: Callable[[Tensor, Tensor], Any], buffer: Tensor, value: Tensor) -> None:
    """`write(buffer, value)`, even for a buffer that a torch.func transform has only captured."""
    if (
        torch.compiler.is_compiling()
        or not _are_functorch_transforms_active()
        or is_functorch_wrapped_tensor(buffer)
    ):
        write(buffer, value)
        return
    with without_transforms():
        value = torch.func.debug_unwrap(value)
        if value.shape != buffer.shape:
            raise RuntimeError(
                "Batch norm under vmap cannot update running statistics that are not batched. "
                "Use evaluation mode or track_running_stats=False, or batch the buffers too."
            )
        write(buffer, value)


def lean_apply(function: Any) -> Callable[..., Tensor]:
    """`function.apply` without the Python wrapper, whose only job is torch.func.

    The function's node also gets to call its backward directly, without looking for a `vjp`.
    """
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


def constant_while_compiling(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True
    return function


def group_named(name: Any) -> Any:
    return None if name is None else torch.distributed.distributed_c10d._resolve_process_group(name)


def is_ddp_shadowing_finished_ranks() -> bool:
    """Whether the running DistributedDataParallel lets ranks go on after others have run out."""
    wrapper = torch.nn.parallel.DistributedDataParallel._active_ddp_module
    joining: Any = None if wrapper is None else wrapper._join_config
    return joining is not None and joining.enable and not joining.throw_on_early_termination


def functional_collectives() -> Any:
    return torch.ops._c10d_functional


def ragged_dim(jagged: Any) -> int:
    return jagged._ragged_idx


def jagged_like(jagged: Any, values: Tensor) -> Tensor:
    """Attention reads the cached lengths, and would otherwise wait for the device to get them."""
    return torch.nested.nested_tensor_from_jagged(
        values,
        jagged.offsets(),
        jagged.lengths(),
        min_seqlen=jagged._maybe_min_seqlen,
        max_seqlen=jagged._maybe_max_seqlen,
    )


def is_foreign_subclass(value: Any) -> bool:
    """Whether it is a tensor of a class that is neither plain nor the compiler's own."""
    own = Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor
    return isinstance(value, Tensor) and type(value) not in own


def never_compile_by_itself(function: Any) -> None:
    """Dynamo may still trace the function as a part of another."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
