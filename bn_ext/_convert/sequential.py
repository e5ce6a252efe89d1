"""The container that `convert(fuse_activation=True)` makes of an `nn.Sequential`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.jit import is_scripting

from bn_ext._convert.foreign import FrozenNorm
from bn_ext._convert.fusion import activation_at, may_fuse_now, skip_idle
from bn_ext._module.options import WithOptions
from bn_ext._spec.activations import Fused
from bn_ext._torch.modules import only_runs_forward
from bn_ext.layers import FusedBatchNorm

_BARE_FORWARDS = (FusedBatchNorm.forward, FrozenNorm.forward)
# Nothing else holds what these return.
_FRESH_OUTPUTS = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


class Fusion(NamedTuple):
    norm: Any
    activation: Fused
    end: int  # the index after the last module that the call covers


def fusion_at(modules: Sequence[nn.Module], index: int) -> Fusion | None:
    """The one call that does the work of `modules[index]` and of some that follow it."""
    module = modules[index]
    if isinstance(module, WithOptions):
        found = activation_at(modules, index + 1) if _takes_activation(module) else None
        return found and Fusion(module, *found)
    # The norm would keep the ReLU's input for backward, and not overwrite it.
    if type(module) is not nn.ReLU or index == 0 or type(modules[index - 1]) not in _FRESH_OUTPUTS:
        return None
    after = skip_idle(modules, index + 1)
    if after == len(modules) or not _takes_activation(modules[after]):
        return None
    is_unwatched = only_runs_forward(modules[index - 1]) and only_runs_forward(module)
    if not is_unwatched or activation_at(modules, after + 1):
        return None
    return Fusion(modules[after], ("relu_first", 0.01), after + 1)


def _takes_activation(module: Any) -> bool:
    return (
        type(module).forward in _BARE_FORWARDS
        and not module._has_activation()
        and only_runs_forward(module)
    )


class Sequential(nn.Sequential):
    """Runs a norm and the activation beside it as one call, where nothing watches between them."""

    # Without annotations, as in stock, so that TorchScript infers the type of the result.
    def forward(self, input):  # type: ignore[no-untyped-def]
        if is_scripting():
            return self._run_in_turn(input)
        else:
            return self._run_fusing(input) if may_fuse_now() else self._run_in_turn(input)

    # jit.freeze drops a norm's unused branches, and so can fold it, only inside a called method.
    def _run_in_turn(self, input):  # type: ignore[no-untyped-def]
        for module in self:
            input = module(input)
        return input

    def _run_fusing(self, input: Any) -> Any:
        modules, index = tuple(self), 0
        while index < len(modules):
            fusion = fusion_at(modules, index) if type(input) is Tensor else None
            if fusion is None:
                input, index = modules[index](input), index + 1
            else:
                input, index = fusion.norm._normalize(input, fused=fusion.activation), fusion.end
        return input
