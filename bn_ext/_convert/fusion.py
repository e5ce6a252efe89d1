"""Whether a norm may apply the activation of a neighbouring module, in the call at hand.

Nothing is moved or remembered, so each module still computes what it did when called by itself.
"""

from collections.abc import Sequence

import torch
from torch import nn
from torch.compiler import is_compiling

from bn_ext._spec import activations
from bn_ext._spec.activations import Fused
from bn_ext._torch.checkpoints import is_in_non_reentrant_checkpoint
from bn_ext._torch.modules import only_runs_forward
from bn_ext._torch.names import MISSING

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def may_fuse_now() -> bool:
    """Tracers get the modules one by one, and the compiler has its own pass.

    The two passes of a non-reentrant checkpoint must save the same tensors, and a hook may be
    present in only one of them.
    """
    return not (
        is_compiling() or MISSING or torch.jit.is_tracing() or is_in_non_reentrant_checkpoint()
    )


def is_idle(module: nn.Module) -> bool:
    """Whether the module just returns its input, with nothing watching."""
    kind = type(module)
    passes = kind is nn.Identity or (kind in _DROPOUTS and not (module.training and module.p))
    return passes and only_runs_forward(module)


def skip_idle(modules: Sequence[nn.Module], index: int) -> int:
    while index < len(modules) and is_idle(modules[index]):
        index += 1
    return index


def activation_at(modules: Sequence[nn.Module], index: int) -> tuple[Fused, int] | None:
    """The activation that `modules[index:]` start with, and the index after it."""
    index = skip_idle(modules, index)
    if index == len(modules):
        return None
    fused = activations.of_module(modules[index])
    return (fused, index + 1) if fused and only_runs_forward(modules[index]) else None
