"""The `save_memory` block."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from bn_ext._memory.recorder import Recorder
from bn_ext._torch import memory, modes, names
from bn_ext._torch.compiler import outside_compiled_graphs


class _Thread(threading.local):
    recorder: Recorder | None = None


_this_thread = _Thread()


class save_memory(contextlib.ContextDecorator):
    """Keeps a recipe for backward in place of each norm's output. Also a decorator.

    A norm keeps its input anyway, and one pass over that makes its output again. The same goes for
    the output's activation, for views of it, and for its sum with a residual. The gradients are
    the same as without. Only the forward needs to be inside.

    Example:
        >>> layers = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1)
        >>> model = bn_ext.convert(nn.Sequential(*layers))
        >>> with bn_ext.save_memory():
        ...     loss = model(torch.randn(32, 8)).sum()
        >>> loss.backward()
    """

    def __init__(self) -> None:
        # None for an entry that has nothing to do, as inside another block.
        self._entered: list[Recorder | None] = []

    def _recreate_cm(self) -> "save_memory":
        # Each call of a decorated function gets its own, since threads may make them.
        return save_memory()

    @outside_compiled_graphs
    def __enter__(self) -> None:
        is_lost = names.SAVE_MEMORY.missing or names.CHECKPOINTS.missing or names.MODES.missing
        outer = _this_thread.recorder
        if is_lost or (outer is not None and modes.is_active(outer)):
            self._entered.append(None)
            return
        # After a graph break Dynamo would compile it for one `func`, and reuse that for others.
        memory.never_compile_by_itself(Recorder.__torch_function__)
        recorder = _this_thread.recorder = Recorder(outer)
        recorder.__enter__()
        self._entered.append(recorder)

    @outside_compiled_graphs
    def __exit__(self, *exception: Any) -> None:
        if (recorder := self._entered.pop()) is None:
            return
        _this_thread.recorder = recorder.outer
        recorder.__exit__(*exception)
        recorder.settle_all()
        if not recorder.has_seen_a_norm and exception[0] is None:
            _warn_once_of_no_norm()


@functools.cache
def _warn_once_of_no_norm() -> None:
    warnings.warn(
        "bn_ext.save_memory() saved nothing, because no converted norm ran inside it. Call "
        'bn_ext.convert(model), or compile it with backend="bn_ext". A norm that Inductor has '
        "compiled does not count, since Inductor plans its own memory.",
        stacklevel=1,
    )


def current_recorder() -> Recorder | None:
    return None if is_dynamo_compiling() else _this_thread.recorder


def followed(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a compiled graph with the recorder's mode on. Newer versions of Dynamo turn it off."""
    if (recorder := _this_thread.recorder) is None or modes.is_active(recorder):
        return function(*arguments)
    with recorder:
        return function(*arguments)
