"""Makes sure that a subclass with a forward of its own does not ignore bn_ext's options.

Only a call shows whether that forward leaves the work to `super().forward`, which is ours. So the
converted class has one mixin above the subclass to await that call, and one below to notice it.
"""

import functools
import threading
from typing import Any

import torch
from torch import nn


class _Calls(threading.local):
    awaited: Any = None  # the layer whose own forward has not yet come to ours


_calls = _Calls()


def checked_forward(original: Any) -> Any:
    """The forward of the converted class. It runs that of `original`."""

    @functools.wraps(original.forward)
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not (extras := _extras(layer, original)):
            return original.forward(layer, *args, **kwargs)
        buffers = [] if torch.compiler.is_compiling() else list(layer.buffers(recurse=False))
        before = [each.clone() for each in buffers]
        outer, _calls.awaited = _calls.awaited, layer
        try:
            output = original.forward(layer, *args, **kwargs)
            has_missed_ours = _calls.awaited is layer
        finally:
            _calls.awaited = outer
        if not has_missed_ours:
            return output
        for buffer, value in zip(buffers, before, strict=True):
            buffer.data.copy_(value)
        raise RuntimeError(
            f"{original.__name__}.forward did not leave this call to super().forward, so bn_ext "
            f"cannot apply {', '.join(extras)}. Convert the model without that, or leave this "
            "layer out."
        )

    return forward


def _extras(layer: Any, original: type) -> list[str]:
    """The names of what only our forward would do for this call."""
    found = list(layer.options_beyond_stock())
    if layer.training and getattr(layer, "_may_synchronize", False):
        found += [] if issubclass(original, nn.SyncBatchNorm) else ["sync"]
    if layer.training and layer._pooled_moments is not None:
        found.append("pool_statistics")
    return found


def mixin_above(original: type) -> type:
    """The class that `super(type(self), self).forward` comes to.

    That spelling means the class after `original`, and would otherwise now mean `original` itself.
    """

    class Above:
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            return super(original, self).forward(*args, **kwargs)  # type: ignore[arg-type]

    return Above


def mixin_below() -> type:
    """The class that `super().forward` comes to, just before ours."""

    class Below:
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            if _calls.awaited is self:
                _calls.awaited = None
            return super().forward(*args, **kwargs)  # type: ignore[misc]

    return Below
