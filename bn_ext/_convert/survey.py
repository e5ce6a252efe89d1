"""Finds the batch norms of a model, whoever wrote them."""

from torch import nn

from bn_ext._convert import frozen
from bn_ext._convert.classes import why_unreachable
from bn_ext._module.options import WithOptions
from bn_ext._torch.modules import StockBatchNorm


def _is_named(module: nn.Module, word: str) -> bool:
    return any(word in each.__name__ for each in type(module).__mro__)


def _is_declared(module: nn.Module) -> bool:
    return any(map(frozen.is_declared, type(module).__mro__))


def is_norm(module: nn.Module) -> bool:
    if isinstance(module, StockBatchNorm | WithOptions) or _is_declared(module):
        return True
    # A scripted module has lost its class, but not its name.
    has_name = _is_named(module, "BatchNorm") or "BatchNorm" in str(
        getattr(module, "original_name", "")
    )
    return has_name and hasattr(module, "running_var")


def is_frozen_by_class(norm: nn.Module) -> bool:
    """Whether its class never updates running statistics."""
    is_frozen = isinstance(norm, WithOptions) or _is_declared(norm) or _is_named(norm, "Frozen")
    return is_frozen and not isinstance(norm, StockBatchNorm)


def norms_of(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if is_norm(module)}


def why_left_behind(norm: nn.Module) -> str | None:
    """Why `convert` cannot give this norm to the kernels, or None."""
    return None if isinstance(norm, WithOptions) else why_unreachable(norm)


def title(name: str) -> str:
    return f"layer '{name}'" if name else "the layer"
