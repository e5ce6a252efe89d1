"""Finds the activation checkpoints around a call. torch offers no way to ask, so this reads the
Python stack and the saved-tensor hooks.

A segment is one checkpointed call. It is the autograd node for a reentrant checkpoint, and torch's
`_CheckpointFrame` for a non-reentrant one.
"""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from bn_ext._torch import autograd

_CHECKPOINT_MODULE = "torch.utils.checkpoint"


class Replay(NamedTuple):
    """Code that backward runs, and that may be repeating a forward."""

    segment: Any
    # A non-reentrant checkpoint always repeats its first pass. A function's backward need not.
    is_certain: bool
    # The backward of a compiled graph, which has itself kept what its recomputation needs.
    is_compiled: bool = False


def _is_torchs(hooks: autograd.Hooks) -> bool:
    return getattr(hooks[0], "__module__", None) == _CHECKPOINT_MODULE


def is_in_non_reentrant_checkpoint() -> bool:
    """Whether such a checkpoint takes the tensors that are saved now, in either of its passes."""
    hooks = autograd.saved_tensor_hooks()
    return hooks is not None and _is_torchs(hooks)


def is_in_traced_checkpoint() -> bool:
    """Whether the compiler is tracing a checkpoint. Older versions only mark its nodes."""
    return is_in_non_reentrant_checkpoint() or "recompute" in torch.fx.traceback.get_current_meta()


def _callers() -> Iterator[tuple[str, str, FrameType]]:
    """The module, name and frame of each caller, up to the start of the innermost backward."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if (module, name) == ("torch.autograd.graph", "_engine_run_backward"):
            return
        yield module, name, frame
        frame = frame.f_back


def innermost_replay() -> Replay | None:
    """The checkpoint or autograd function whose backward is running, or None if there is none."""
    if autograd.backward_number() == -1:
        return None
    for module, name, frame in _callers():
        if (module, name) == (_CHECKPOINT_MODULE, "unpack_hook"):
            return Replay(frame.f_locals.get("frame"), is_certain=True)
        if module == "torch.autograd.function":
            node = frame.f_locals.get("self")
            if isinstance(node, BackwardCFunction):
                return Replay(node, False, hasattr(getattr(node, "_forward_cls", None), "_aot_id"))
    return None


def running_functions() -> list[Any]:
    """The nodes of the autograd functions whose forward is running. Any may be a checkpoint."""
    if autograd.is_outside_functions():
        return []
    first_arguments = (
        frame.f_locals.get(frame.f_code.co_varnames[0])
        for _, name, frame in _callers()
        if name == "forward" and frame.f_code.co_argcount and frame.f_code.co_varnames[0] != "self"
    )
    return [each for each in first_arguments if isinstance(each, BackwardCFunction)]


def running_checkpoints() -> list[Any]:
    """The non-reentrant segments whose first pass is running."""
    packs = [hooks[0] for hooks in autograd.all_saved_tensor_hooks() if _is_torchs(hooks)]
    segments = [inspect.getclosurevars(pack).nonlocals.get("frame") for pack in packs]
    return [each for each in segments if each is not None]
