"""Autograd's state, and the quickest way into an `autograd.Function`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from bn_ext._torch.names import CHECKPOINTS, SMALL_CALLS

type Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

# The number of the backward that is running, or -1.
backward_number = CHECKPOINTS.find(
    "torch._C:_current_graph_task_id", lambda: 0 if ModuleTracker().is_bw else -1
)
# False inside the forward of any `autograd.Function`, where `no_grad` alone leaves it true.
is_outside_functions = SMALL_CALLS.find("torch._C:_is_fwd_grad_enabled", lambda: False)
# Its argument is whether to answer also while the compiler traces.
top_hooks = CHECKPOINTS.find("torch._C:_autograd._top_saved_tensors_default_hooks", lambda _: None)
_pop_hooks = CHECKPOINTS.find("torch._C:_autograd._pop_saved_tensors_default_hooks")
_push_hooks = CHECKPOINTS.find("torch._C:_autograd._push_saved_tensors_default_hooks")


def saved_tensor_hooks() -> Hooks | None:
    """The hooks that would get a tensor that is saved now."""
    return top_hooks(True)


def all_saved_tensor_hooks() -> list[Hooks]:
    """The whole stack of hooks, innermost first. torch shows only its top."""
    found = []
    while not CHECKPOINTS.missing and (hooks := saved_tensor_hooks()) is not None:
        found.append(hooks)
        _pop_hooks()
    for hooks in reversed(found):
        _push_hooks(*hooks)
    return found


def lean_apply(function: Any) -> Callable[..., Tensor]:
    """`function.apply` without the Python wrapper, whose only job is torch.func.

    The function's node also gets to call its backward directly, without looking for a `vjp`.
    """
    if node_class := getattr(function, "_backward_cls", None):
        node_class.apply = function.backward
    return super(torch.autograd.Function, function).apply
