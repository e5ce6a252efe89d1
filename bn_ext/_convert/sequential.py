"""The container that `convert` makes of an `nn.Sequential`, to fuse its modules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from bn_ext._convert.foreign import FrozenNorm
from bn_ext._convert.neighbours import activation_at, dropout_at, may_fuse_now, skip_idle
from bn_ext._dispatch.entry import dropout
from bn_ext._module.options import WithOptions
from bn_ext._spec.activations import Fused
from bn_ext._torch import modes
from bn_ext._torch.modules import only_runs_forward
from bn_ext.layers import FusedBatchNorm

_BARE_FORWARDS = (FusedBatchNorm.forward, FrozenNorm.forward)
# What a fusion starts with.
_STARTS = (WithOptions, nn.ReLU)
# Nothing else holds what these return.
_FRESH_OUTPUTS = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


class Fusion(NamedTuple):
    """One call of a norm that does the work of several modules."""

    norm: Any
    activation: Fused | None
    dropout: float | None
    end: int  # the index after the last module that the call covers


def fusion_at(modules: Sequence[nn.Module], index: int, with_dropout: bool) -> Fusion | None:
    """The call that does the work of `modules[index]` and of some that follow it, if any."""
    norm, activation, end = modules[index], None, index + 1
    if type(norm) is nn.ReLU and _has_fresh_input(modules, index):
        after = skip_idle(modules, end)
        if after == len(modules) or activation_at(modules, after + 1):
            return None
        norm, activation, end = modules[after], ("relu_first", 0.01), after + 1
    if not isinstance(norm, WithOptions) or not _is_bare(norm):
        return None
    if norm._has_activation():
        if activation:
            return None
    elif not activation and (found := activation_at(modules, end)):
        activation, end = found
    probability = None
    if with_dropout and (dropping := dropout_at(modules, end)):
        probability, end = dropping
    if isinstance(norm, FrozenNorm) and not norm._may_fuse(activation, probability):
        return None
    return Fusion(norm, activation, probability, end) if activation or probability else None


def _has_fresh_input(modules: Sequence[nn.Module], index: int) -> bool:
    """Whether nothing else sees the ReLU's input, which the norm would keep and not overwrite."""
    is_fresh = index > 0 and type(modules[index - 1]) in _FRESH_OUTPUTS
    return is_fresh and only_runs_forward(modules[index - 1]) and only_runs_forward(modules[index])


def _is_bare(norm: Any) -> bool:
    """Whether calling the norm runs our forward alone, and that does not end in a dropout."""
    is_ours = type(norm).forward in _BARE_FORWARDS
    return is_ours and not norm._has_dropout() and only_runs_forward(norm)


class Sequential(nn.Sequential):
    """Runs a norm and its neighbours as one call, where nothing watches between them."""

    _fuses_dropout = False

    def forward(self, input: Any) -> Any:
        if is_compiling():
            return super().forward(input)
        modules, index = tuple(self), 0
        may_fuse, with_dropout = may_fuse_now(), self._fuses_dropout
        while index < len(modules):
            module = modules[index]
            is_candidate = isinstance(module, _STARTS) and may_fuse and type(input) is Tensor
            if is_candidate and (fusion := fusion_at(modules, index, with_dropout)):
                norm, activation, probability, index = fusion
                input = norm._normalize(input, fused=activation, dropout=probability)
                continue
            if with_dropout and type(module) is nn.Dropout and module.training:
                # It must draw the mask that it would have drawn if fused.
                with modes.Intercepting(F.dropout, dropout):
                    input = module(input)
            else:
                input = module(input)
            index += 1
        return input
