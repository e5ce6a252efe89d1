"""Finds the activation checkpoints around a call. torch offers no way to ask, so this reads the
Python stack and the saved-tensor hooks.

A segment is one checkpointed call. It is the autograd node for a reentrant checkpoint, and torch's
`_CheckpointFrame` for a non-reentrant one.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import CheckpointPolicy

from bn_ext._torch.names import find
from bn_ext._torch.state import top_saved_tensor_hooks

Hooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]

_CHECKPOINT_MODULE = "torch.utils.checkpoint"
_FUNCTION_MODULE = "torch.autograd.function"
_pop_hooks = find("torch._C:_autograd._pop_saved_tensors_default_hooks")
_push_hooks = find("torch._C:_autograd._push_saved_tensors_default_hooks")


class Replay(NamedTuple):
    """Code that backward runs, and that may be repeating a forward."""

    segment: Any
    # An autograd.Function's backward need not repeat anything, whereas an unpack hook does.
    is_function: bool
    # The backward of a compiled graph, which has itself kept what its recomputation needs.
    is_compiled: bool = False


def saved_tensor_hooks() -> Hooks | None:
    return top_saved_tensor_hooks(True)


def is_in_non_reentrant_checkpoint() -> bool:
    """Whether such a checkpoint takes the tensors that are saved now, in either of its passes."""
    hooks = saved_tensor_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", None) == _CHECKPOINT_MODULE


def is_in_traced_checkpoint() -> bool:
    """The same while the compiler traces a graph, where older versions only mark the nodes."""
    return is_in_non_reentrant_checkpoint() or "recompute" in torch.fx.traceback.get_current_meta()


@contextlib.contextmanager
def never_recomputed() -> Iterator[None]:
    """Has the compiler keep for backward the results of what is traced inside the block."""
    # Not at the top, since it imports sympy.
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode()
    nodes: Any = [] if mode is None else mode.tracer.graph.nodes
    before = len(nodes)
    yield
    for node in list(nodes)[before:]:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _callers() -> Iterator[FrameType]:
    """The frames up to the start of the innermost backward."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        yield frame
        frame = frame.f_back


def innermost_replay() -> Replay | None:
    """None in a backward hook."""
    for frame in _callers():
        name, module = frame.f_code.co_name, frame.f_globals.get("__name__")
        if "unpack" in name:
            is_torchs = module == _CHECKPOINT_MODULE
            return Replay(frame.f_locals.get("frame") if is_torchs else None, is_function=False)
        if module == _FUNCTION_MODULE:
            node = frame.f_locals.get("self")
            if isinstance(node, BackwardCFunction):
                return Replay(node, True, hasattr(node._forward_cls, "_aot_id"))  # type: ignore[attr-defined]
    return None


def recording_segments() -> list[Any]:
    """The segments whose first pass is running."""
    segments = [
        inspect.getclosurevars(pack).nonlocals.get("frame")
        for pack, _ in _all_saved_tensor_hooks()
        if getattr(pack, "__module__", None) == _CHECKPOINT_MODULE
    ]
    # A function's forward runs without gradients, and its first argument is its node.
    for frame in () if torch.is_grad_enabled() else _callers():
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            node = frame.f_locals.get(code.co_varnames[0])
            segments.append(node if isinstance(node, BackwardCFunction) else None)
    return [each for each in segments if each is not None]


def _all_saved_tensor_hooks() -> list[Hooks]:
    """torch shows only the top of their stack."""
    if not (_pop_hooks and _push_hooks):
        return [hooks] if (hooks := saved_tensor_hooks()) else []
    found = []
    while (hooks := saved_tensor_hooks()) is not None:
        found.append(hooks)
        _pop_hooks()
    for hooks in reversed(found):
        _push_hooks(*hooks)
    return found
