"""Tells a user which route the calls took."""

import contextlib
import dataclasses
from collections.abc import Iterator

from bn_ext import _kernels


@dataclasses.dataclass(eq=False)
class Explanation:
    """How many native calls ran, and why each other call went through PyTorch's operators."""

    kernel_calls: int = 0
    fallbacks: list[str] = dataclasses.field(default_factory=list)


_explanations: list[Explanation] = []


def note_fallback(reason: str) -> None:
    for explanation in _explanations:
        explanation.fallbacks.append(reason)


@contextlib.contextmanager
def explain() -> Iterator[Explanation]:
    """Records the route of every forward and backward that runs inside the block, on any thread.

    Example:
        >>> with bn_ext.explain() as explanation:
        ...     output = bn_ext.BatchNorm1d(8)(torch.randn(32, 8))
        >>> explanation
        Explanation(kernel_calls=1, fallbacks=[])
    """
    explanation = Explanation()
    before = _kernels.module.kernel_calls()
    _explanations.append(explanation)
    try:
        yield explanation
    finally:
        _explanations.remove(explanation)
        explanation.kernel_calls = _kernels.module.kernel_calls() - before
