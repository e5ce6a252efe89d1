"""What torch is doing around a call: modes, transforms, tracers and autograd."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.node import map_aggregate
from torch.utils.module_tracker import ModuleTracker

from bn_ext._torch.names import MISSING, find


def _assert_now(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _map_only(kind: type, function: Callable[[Any], Any], values: Any) -> Any:
    return map_aggregate(values, lambda each: function(each) if isinstance(each, kind) else each)


def _leaves(values: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(values, found.append)
    return found


_dispatch_mode_count = find("torch._C:_len_torch_dispatch_stack", lambda: 1)
_dispatch_modes = find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list)
_has_function_mode = find("torch._C:_is_torch_function_mode_enabled", lambda: True)
_function_modes = find("torch.overrides:_get_current_function_mode_stack", lambda: [None])
_is_jit_tracing = find("torch._C:_is_tracing")
_OWN_TENSOR_TYPES = (
    Tensor,
    torch.nn.Parameter,
    FakeTensor := find("torch._subclasses.fake_tensor:FakeTensor"),
    find("torch._subclasses.functional_tensor:FunctionalTensor"),
)
# This one changes, so it is read where it is needed.
find("torch.autograd.forward_ad:_current_level")
if torch.distributed.is_available():
    _resolve_group = find("torch.distributed.distributed_c10d:_resolve_process_group")
    find("torch.nn.parallel:DistributedDataParallel._active_ddp_module")

outside_compiled_graphs = find("torch:_disable_dynamo") or torch.compiler.disable
hidden_from_dispatch_modes = find(
    "torch.utils._python_dispatch:_disable_current_modes", contextlib.nullcontext
)
without_function_modes = find("torch._C:DisableTorchFunction")
without_transforms = find("torch._C:_DisableFuncTorch", contextlib.nullcontext)
flatten = find("torch.utils._pytree:tree_leaves", _leaves)
map_only = find("torch.utils._pytree:tree_map_only", _map_only)
after_backward = find("torch.autograd:Variable._execution_engine.queue_callback")
is_transforming = find("torch._C:_are_functorch_transforms_active", lambda: True)
# The number of the backward that is running, or -1.
backward_number = find(
    "torch._C:_current_graph_task_id", lambda: 0 if ModuleTracker().is_bw else -1
)
# Raises a RuntimeError when the graph runs, unless the tensor is true.
assert_in_graph = find("torch:_assert_async", _assert_now)
share_memory = find("torch._C:_is_alias_of")
# Dynamo records this for `tensor.data`.
get_data = find("torch._C:_autograd._get_data_attr")
# Its argument is whether to answer also while the compiler traces.
top_saved_tensor_hooks = find("torch._C:_autograd._top_saved_tensors_default_hooks", lambda _: None)
# What Inductor's code allocates with. It goes past the dispatcher.
_empty_strided_cpu = find("torch._C:_dynamo.guards._empty_strided_cpu")

_ExecutionStrategy = find("torch._C:_dynamo.eval_frame._FrameExecStrategy")
_FrameAction = find("torch._C:_dynamo.eval_frame._FrameAction")
_set_execution_strategy = find("torch._C:_dynamo.eval_frame.set_code_exec_strategy")


def for_the_native_module() -> dict[str, Any]:
    alarms = _dispatch_mode_count, _has_function_mode, is_transforming, _is_jit_tracing
    return {
        "alarms": (lambda: True,) if MISSING else alarms,
        "forward_ad": forward_ad,
        "current_graph_task_id": backward_number,
        "saved_tensor_hooks": top_saved_tensor_hooks,
        "empty_strided_cpu": _empty_strided_cpu,
    }


# Function modes that have no bearing on a norm. torch.set_default_device is one.
HARMLESS_MODES: list[type] = [find("torch.utils._device:DeviceContext", object)]


def is_mode_watching() -> bool:
    """Whether a dispatch mode or a function mode expects to see the call."""
    if _dispatch_mode_count():
        return True
    return _has_function_mode() and any(
        type(mode) not in HARMLESS_MODES for mode in _function_modes()
    )


def is_active(function_mode: Any) -> bool:
    return _has_function_mode() and function_mode in _function_modes()


def is_mode_tracing() -> bool:
    """Whether one of the compiler's own dispatch modes is active, as in make_fx."""
    return any(mode.is_infra_mode() for mode in _dispatch_modes())


def version_of(tensor: Tensor) -> int:
    return tensor._version


def has_dual_level() -> bool:
    return forward_ad._current_level >= 0


# In torch 2.11 the public function also says yes under torch.compile.
is_exporting = (
    (lambda: torch.compiler._is_exporting_flag)
    if torch.__version__ < "2.12.0.dev0"
    else torch.compiler.is_exporting
)


def must_emit_stock_operator() -> bool:
    """Whether a graph is being recorded for tools that look for PyTorch's own batch norm."""
    if torch.compiler.is_dynamo_compiling():
        return is_exporting() or is_transforming()
    return is_exporting() or torch.jit.is_tracing()


def readable(tensor: Tensor) -> Tensor | None:
    """The plain tensor that holds the values, unless reading them would escape a tracer."""
    if torch.compiler.is_compiling() or is_mode_tracing():
        return None
    tensor = torch.func.debug_unwrap(tensor)
    return tensor if type(tensor) is Tensor else None


def is_transformed(tensor: Tensor) -> bool:
    """Whether a torch.func transform has wrapped it."""
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


def write_buffer(write: Callable[[Tensor, Tensor], Any], buffer: Tensor, value: Tensor) -> None:
    """`write(buffer, value)`, even for a buffer that a torch.func transform has only captured."""
    if torch.compiler.is_compiling() or not is_transforming() or is_transformed(buffer):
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
    if node_class := getattr(function, "_backward_cls", None):
        node_class.apply = function.backward
    return super(torch.autograd.Function, function).apply


def constant_while_compiling(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True
    return function


def group_named(name: Any) -> Any:
    return None if name is None else _resolve_group(name)


def is_ddp_shadowing_finished_ranks() -> bool:
    """Whether the running DistributedDataParallel lets ranks go on after others have run out."""
    wrapper = getattr(torch.nn.parallel.DistributedDataParallel, "_active_ddp_module", None)
    joining = getattr(wrapper, "_join_config", None)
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
    return isinstance(value, Tensor) and type(value) not in _OWN_TENSOR_TYPES


def never_compile_by_itself(function: Any) -> None:
    """Dynamo may still trace the function as a part of another."""
    never = _ExecutionStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT)
    _set_execution_strategy(function.__code__, never)
