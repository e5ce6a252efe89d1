"""nn.Module's internals."""

from typing import TYPE_CHECKING, Any

from torch import nn

from bn_ext._torch.names import find

if TYPE_CHECKING:
    StockBatchNorm = nn.modules.batchnorm._BatchNorm
else:
    StockBatchNorm = nn.BatchNorm1d.__base__

_GLOBAL_HOOKS = tuple(
    find(f"torch.nn.modules.module:_global_{kind}_hooks", {"unknown": None})
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
)


def has_hooks(module: nn.Module) -> bool:
    """Whether some hook, global or not, sees what the module's forward takes or gives."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or any(_GLOBAL_HOOKS)
    )


def only_runs_forward(module: nn.Module) -> bool:
    """Whether calling the module does nothing but run the forward of its class."""
    return not (has_hooks(module) or "forward" in vars(module) or module._compiled_call_impl)


def registries(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """The dictionaries that hold a module's attributes."""
    own = vars(module)
    return own, *(own.get(name, {}) for name in ("_parameters", "_buffers", "_modules"))


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children_of(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, this keeps a child that stands in two places."""
    return module._modules
