"""nn.Module's internals."""

from typing import TYPE_CHECKING, Any

from torch import nn

from bn_ext._torch.names import CONTAINERS

if TYPE_CHECKING:
    StockBatchNorm = nn.modules.batchnorm._BatchNorm
else:
    StockBatchNorm = nn.BatchNorm1d.__base__

_KINDS = ("forward", "forward_pre", "backward", "backward_pre")
_GLOBAL_HOOKS = tuple(
    CONTAINERS.find(f"torch.nn.modules.module:_global_{kind}_hooks", {"unknown": None})
    for kind in _KINDS
)
_CALL = nn.Module.__call__


def has_hooks(module: nn.Module) -> bool:
    """Whether some hook, global or not, may see what the module's forward takes or gives."""
    own = module.__dict__
    return bool(
        own.get("_forward_hooks", True)
        or own.get("_forward_pre_hooks", True)
        or own.get("_backward_hooks", True)
        or own.get("_backward_pre_hooks", True)
        or any(_GLOBAL_HOOKS)
    )


def only_runs_forward(module: nn.Module) -> bool:
    """Whether calling the module does nothing but run the forward of its class."""
    own = module.__dict__
    is_replaced = "forward" in own or own.get("_compiled_call_impl")
    return type(module).__call__ is _CALL and not (is_replaced or has_hooks(module))


def registries(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """The dictionaries that hold a module's attributes."""
    own = vars(module)
    return own, *(own.get(name, {}) for name in ("_parameters", "_buffers", "_modules"))


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """The module's own buffers by name. Writing to it replaces one, without running any hook."""
    return registries(module)[2]


def parameters_and_buffers(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's own, by name. This spelling leaves Dynamo the least to check."""
    return module._parameters, module._buffers


def has_stock_getattr(kind: type[nn.Module]) -> bool:
    """Whether the class finds its tensors where `parameters_and_buffers` does."""
    is_stocks = kind.__getattr__ is nn.Module.__getattr__
    return is_stocks and {"_parameters", "_buffers"} <= vars(nn.Module()).keys()
