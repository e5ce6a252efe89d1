"""Training in less memory."""

import contextlib
from typing import Any

from bn_ext._memory.recorder import recording
from bn_ext._torch.compiler import outside_compiled_graphs


class save_memory(contextlib.ContextDecorator):
    """Keeps a recipe for backward in place of each norm's output. Also a decorator.

    A norm keeps its input anyway, and one pass over that makes its output again. The same goes for
    the output's activation, for views of it, and for its sum with a residual. The gradients are
    the same as without. Only the forward needs to be inside.

    Example:
        >>> model = bn_ext.convert(nn.Sequential(nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1)))
        >>> with bn_ext.save_memory():
        ...     loss = model(torch.randn(32, 8)).sum()
        >>> loss.backward()
    """

    def __init__(self) -> None:
        self._entered: list[Any] = []

    def _recreate_cm(self) -> "save_memory":
        # Each call of a decorated function gets its own, since threads may make them.
        return save_memory()

    @outside_compiled_graphs
    def __enter__(self) -> None:
        context = recording()
        context.__enter__()
        self._entered.append(context)

    @outside_compiled_graphs
    def __exit__(self, *exception: Any) -> None:
        self._entered.pop().__exit__(*exception)
