"""The private names that only `save_memory` needs."""

from typing import Any

from torch import Tensor

from bn_ext._torch.names import SAVE_MEMORY

without_function_modes = SAVE_MEMORY.find("torch._C:DisableTorchFunction")
after_backward = SAVE_MEMORY.find("torch.autograd:Variable._execution_engine.queue_callback")
# Dynamo records this for `tensor.data`.
get_data = SAVE_MEMORY.find("torch._C:_autograd._get_data_attr")

_ExecutionStrategy = SAVE_MEMORY.find("torch._C:_dynamo.eval_frame._FrameExecStrategy")
_FrameAction = SAVE_MEMORY.find("torch._C:_dynamo.eval_frame._FrameAction")
_set_execution_strategy = SAVE_MEMORY.find("torch._C:_dynamo.eval_frame.set_code_exec_strategy")


def version_of(tensor: Tensor) -> int:
    return tensor._version


def never_compile_by_itself(function: Any) -> None:
    """Keeps Dynamo from compiling the function, except as a part of another."""
    never = _ExecutionStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT)
    _set_execution_strategy(function.__code__, never)
