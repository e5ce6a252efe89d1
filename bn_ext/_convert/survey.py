"""Finds the batch norms of a model, whoever wrote them."""

import torch
from torch import nn

from bn_ext._convert.classes import why_unreachable
from bn_ext._module.options import WithOptions
from bn_ext._torch.modules import StockBatchNorm, buffers_of


def _class_names(module: nn.Module) -> str:
    # A scripted module has lost its class, but not its name.
    if isinstance(module, torch.jit.ScriptModule):
        return str(getattr(module, "original_name", ""))
    return " ".join(each.__name__ for each in type(module).__mro__)


def is_norm(module: nn.Module) -> bool:
    if isinstance(module, StockBatchNorm | WithOptions):
        return True
    return "running_var" in buffers_of(module) and "BatchNorm" in _class_names(module)


def is_frozen_by_class(norm: nn.Module) -> bool:
    return not isinstance(norm, StockBatchNorm) and "Frozen" in _class_names(norm)


def norms_of(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if is_norm(module)}


def why_left_behind(norm: nn.Module) -> str | None:
    """Why `convert` cannot give this norm to the kernels, or None."""
    return None if isinstance(norm, WithOptions) else why_unreachable(norm)


def title(name: str) -> str:
    return f"layer '{name}'" if name else "the layer"
