"""The private names that only `save_memory` needs."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from bn_ext._torch.names import SAVE_MEMORY

without_function_modes = SAVE_MEMORY.find("torch._C:DisableTorchFunction")
after_backward = SAVE_MEMORY.find("torch.autograd:Variable._execution_engine.queue_callback")
# Its clone shares the memory until either side asks for a pointer to write through.
lazy_clone = SAVE_MEMORY.find("torch:_lazy_clone")
is_copy_on_write = SAVE_MEMORY.find("torch._C:_is_cow_tensor")

allows_saved_tensor_hooks = SAVE_MEMORY.find("torch._C:_autograd._saved_tensors_hooks_is_enabled")

_use_count = SAVE_MEMORY.find("torch._C:_storage_Use_Count")
_schemas_of = SAVE_MEMORY.find("torch._C:_jit_get_schemas_for_operator")
_ExecutionStrategy = SAVE_MEMORY.find("torch._C:_dynamo.eval_frame._FrameExecStrategy")
_FrameAction = SAVE_MEMORY.find("torch._C:_dynamo.eval_frame._FrameAction")
_set_execution_strategy = SAVE_MEMORY.find("torch._C:_dynamo.eval_frame.set_code_exec_strategy")
# These are read from instances.
SAVE_MEMORY.find("torch._C:_autograd.SavedTensor.data")
SAVE_MEMORY.find("torch._C:_autograd.SavedTensor.unpack_hook")

_SLOT = "_raw_saved_"


def version_of(tensor: Tensor) -> int:
    return tensor._version


def count_tensors_on(storage: UntypedStorage) -> int:
    """The number of tensors that share the storage, in Python or in C++."""
    return _use_count(storage._cdata) - 1  # `storage` itself is the other user


def writes_only_to_out(name: str) -> bool:
    """Whether ATen has this operator, and its schemas let it write no tensor but `out=`."""
    schemas = _schemas_of(f"aten::{name}")
    return bool(schemas) and not any(
        each.alias_info and each.alias_info.is_write and "Tensor" in str(each.type)
        for schema in schemas
        for each in schema.arguments
        if not each.is_out
    )


@functools.cache
def _slot_names(kind: type) -> list[str]:
    is_built_in = not issubclass(kind, torch.autograd.function.BackwardCFunction)
    return [name for name in dir(kind) if is_built_in and name.startswith(_SLOT)]


def saved_without_hooks(node: Any) -> Iterator[tuple[Any, Tensor]]:
    """Each slot in which a node of torch's own holds a tensor that backward could still use."""
    kind: Any = type(node)
    for name in _slot_names(kind):
        try:
            slot = getattr(node, name)
            if getattr(slot, "unpack_hook", True) is None and slot.data is not None:
                getattr(node, name.removeprefix("_raw"))  # raises if it has changed since
                yield slot, slot.data
        except RuntimeError:
            continue


def never_compile_by_itself(function: Any) -> None:
    """Keeps Dynamo from compiling the function and its callees, except as a part of another."""
    never = _ExecutionStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
    _set_execution_strategy(function.__code__, never)
