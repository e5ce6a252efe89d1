"""Swapping the batch norms of a whole model, in place.

Only a layer's class changes, so its parameters, hooks and every reference to it stay as they are.
"""

import collections
import itertools
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from . import layers
from .dispatch import has_call_hooks, has_output_hooks

Model = TypeVar("Model", bound=nn.Module)

_FUSED_FOR_STOCK: dict[type, type] = {
    nn.BatchNorm1d: layers.BatchNorm1d,
    nn.BatchNorm2d: layers.BatchNorm2d,
    nn.BatchNorm3d: layers.BatchNorm3d,
    nn.LazyBatchNorm1d: layers.LazyBatchNorm1d,
    nn.LazyBatchNorm2d: layers.LazyBatchNorm2d,
    nn.LazyBatchNorm3d: layers.LazyBatchNorm3d,
    nn.SyncBatchNorm: layers.SyncBatchNorm,
}
_STOCK_FOR_FUSED = {fused: stock for stock, fused in _FUSED_FOR_STOCK.items()}
_ACTIVATION_NAMES = {
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.LeakyReLU: "leaky_relu",
    nn.SiLU: "silu",
    nn.GELU: "gelu",
}


class FoldedActivation(nn.Identity):
    """Holds the place of an activation that the norm before it now applies. Pickles name it."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        # In a tuple it is no submodule, so tools that walk the model do not take it for one in use.
        self.original = (activation,)
        self.training = activation.training

    def extra_repr(self) -> str:
        return repr(self.original[0])


def convert(
    model: Model, *, fuse_activation: bool = False, sync: bool = False, process_group: Any = None
) -> Model:
    """Turns every stock batch norm in `model` into bn_ext's, and returns `model`.

    `fuse_activation` folds an activation that directly follows a norm in an `nn.Sequential` into
    that norm. `sync` makes every norm a `SyncBatchNorm` over `process_group`.
    """
    if process_group is not None and not sync:
        raise ValueError("process_group needs sync=True")
    norms = _layers_of(model, _FUSED_FOR_STOCK.keys() | _STOCK_FOR_FUSED.keys())
    for name, layer in norms.items() if sync else ():
        if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
            raise ValueError(f"cannot synchronize {name}: it is lazy, so run one batch first")
        if getattr(layer, "ghost_batch_size", None) is not None:
            raise ValueError(f"cannot synchronize {name}: ghost batches are local to a process")
    for layer in norms.values():
        kind = parametrize.type_before_parametrizations(layer)
        vars(layer).update(layers.EXTRAS | vars(layer))
        _set_class(layer, layers.SyncBatchNorm if sync else _FUSED_FOR_STOCK.get(kind, kind))
        if sync and (process_group is not None or not hasattr(layer, "process_group")):
            layer.process_group = process_group
    if fuse_activation:
        _fold_activations(model)
    return model


def revert(model: Model) -> Model:
    """Turns every bn_ext layer in `model` back into stock's, and returns `model`.

    If stock cannot express the options of some layer, raises `ValueError` and changes nothing.
    """
    norms = _layers_of(model, _STOCK_FOR_FUSED.keys())
    folds = [each for each in _followers(model) if isinstance(each[3], FoldedActivation)]
    folded = {norm for _, norm, _, _ in folds}
    for name, layer in norms.items():
        for option, value in layer.options_beyond_stock().items():
            if option != "activation" or layer not in folded:
                raise ValueError(f"cannot revert {name}: stock has no {option}={value!r}")
    for sequence, _, index, placeholder in folds:
        sequence[index] = placeholder.original[0].train(placeholder.training)
    for layer in norms.values():
        _set_class(layer, _STOCK_FOR_FUSED[parametrize.type_before_parametrizations(layer)])
        for option in layers.EXTRAS:
            vars(layer).pop(option, None)
    return model


def _layers_of(model: nn.Module, kinds: Any) -> dict[str, Any]:
    """By exact class, since a subclass may depend on the forward that it inherits."""
    return {
        f"layer '{name}'" if name else "the layer": module
        for name, module in model.named_modules()
        if parametrize.type_before_parametrizations(module) in kinds
    }


def _set_class(layer: nn.Module, kind: type) -> None:
    if parametrize.is_parametrized(layer):
        # A parametrized layer has a class of its own, which holds its properties.
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(layer))))
    layer.__class__ = kind


def _followers(model: nn.Module) -> list[tuple[nn.Sequential, Any, int, Any]]:
    """Each of our norms in a sequence, with the index and the module that come next."""
    return [
        (sequence, norm, index, follower)
        for sequence in model.modules()
        if isinstance(sequence, nn.Sequential) and type(sequence).forward is nn.Sequential.forward
        for index, (norm, follower) in enumerate(itertools.pairwise(sequence), start=1)
        if parametrize.type_before_parametrizations(norm) in _STOCK_FOR_FUSED
    ]


def _fold_activations(model: nn.Module) -> None:
    # A norm with two places in the model may be followed by something else in the other.
    places = collections.Counter(
        child
        for parent in model.modules()
        for name, child in parent.named_modules(remove_duplicate=False)
        if name and "." not in name
    )
    for sequence, norm, index, follower in _followers(model):
        if (
            type(follower) in _ACTIVATION_NAMES
            and getattr(follower, "approximate", "none") == "none"
            and norm.activation is None
            and places[norm] == 1
            and not has_output_hooks(norm)
            and not has_call_hooks(follower)
        ):
            norm.activation = _ACTIVATION_NAMES[type(follower)]
            norm.negative_slope = float(getattr(follower, "negative_slope", norm.negative_slope))
            sequence[index] = FoldedActivation(follower)
