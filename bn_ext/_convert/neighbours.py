"""Which neighbouring modules a norm may do the work of, in the call at hand.

Nothing is moved or remembered, so each module still computes what it did when called by itself.
"""

from collections.abc import Sequence

from torch import nn
from torch.compiler import is_compiling

from bn_ext._spec import activations
from bn_ext._spec.activations import Fused
from bn_ext._torch import names
from bn_ext._torch.checkpoints import is_in_non_reentrant_checkpoint
from bn_ext._torch.modules import only_runs_forward

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def may_fuse_now() -> bool:
    """Whether modules may be fused at all. The compiler gets them one by one, and has its own pass.

    The two passes of a non-reentrant checkpoint must save the same tensors, and a hook may be
    present in only one of them.
    """
    return not (is_compiling() or names.CHECKPOINTS.missing or is_in_non_reentrant_checkpoint())


def skip_idle(modules: Sequence[nn.Module], index: int) -> int:
    """The index of the first module from `index` on that does more than return its input."""
    while index < len(modules):
        module = modules[index]
        kind = type(module)
        passes = kind is nn.Identity or (kind in _DROPOUTS and not (module.training and module.p))
        if not (passes and only_runs_forward(module)):
            break
        index += 1
    return index


def activation_at(modules: Sequence[nn.Module], index: int) -> tuple[Fused, int] | None:
    """The activation that `modules[index:]` start with, and the index after it."""
    index = skip_idle(modules, index)
    if index == len(modules):
        return None
    fused = activations.of_module(modules[index])
    return (fused, index + 1) if fused and only_runs_forward(modules[index]) else None


def dropout_at(modules: Sequence[nn.Module], index: int) -> tuple[float, int] | None:
    """The probability of the dropout that `modules[index:]` start with, and the index after it."""
    index = skip_idle(modules, index)
    module = modules[index] if index < len(modules) else None
    if type(module) is not nn.Dropout or not only_runs_forward(module):
        return None
    return (float(module.p), index + 1) if 0 < module.p <= 1 else None
