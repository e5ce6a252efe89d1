"""The class that a module gets when it is converted.

For someone else's class, that is a new class of the same name which derives from both theirs and
ours. Ours comes between theirs and stock's in the order of resolution, so the module stays an
instance of its class, and its `super().forward` reaches our kernels.
"""

import functools
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from bn_ext._convert import foreign, frozen, own_forward
from bn_ext._convert.sequential import Sequential
from bn_ext._module.options import WithOptions
from bn_ext._module.statistics import WideStatistics
from bn_ext._torch.modules import StockBatchNorm, registries
from bn_ext.layers import STOCK_CLASSES, FusedBatchNorm, SyncBatchNorm

_OUR_CLASSES: dict[type, type] = {stock: ours for ours, stock in STOCK_CLASSES.items()} | {
    StockBatchNorm: FusedBatchNorm,
    nn.Sequential: Sequential,
}
# What a converted layer gains, and its own class must not hide.
_RESERVED = {
    name
    for kind in (WithOptions, WideStatistics, FusedBatchNorm, foreign.FrozenNorm)
    for name in vars(kind)
    if name.startswith("_") and not name.startswith("__") and not hasattr(nn.SyncBatchNorm, name)
}


def class_of(module: nn.Module) -> Any:
    """The module's class, without the one that parametrization puts on top of it."""
    return parametrize.type_before_parametrizations(module)


def set_class(module: nn.Module, kind: type) -> None:
    if parametrize.is_parametrized(module):
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(module))))
    module.__class__ = kind


def original_class(kind: type) -> type:
    """The class that `revert` gives. A user's subclass of one of our layers stays as it is."""
    if kind is Sequential:
        return nn.Sequential
    return vars(kind).get("_original") or STOCK_CLASSES.get(kind, kind)


@functools.cache
def converted_class(original: Any, sync: bool) -> Any:
    if original in STOCK_CLASSES:
        return converted_class(STOCK_CLASSES[original], sync)
    if ours := _OUR_CLASSES.get(original):
        if not sync or ours is SyncBatchNorm:
            return ours
        return _derive(original, (SyncBatchNorm, ours), sync, named_after=SyncBatchNorm)
    if issubclass(original, SyncBatchNorm if sync else WithOptions | Sequential):
        return original
    base: Any = next(filter(_is_known, original.__mro__[1:]), None)
    below = () if base is None else (converted_class(base, sync),)
    # Without a known base it is a declared frozen class. A process that only loads a pickle may
    # not have declared it.
    if adapter := foreign.adapter_for(original) or (None if below else foreign.FrozenNorm):
        return _derive(original, (adapter, original, *below), sync, original)
    if original.forward is base.forward:
        return _derive(original, (original, *below), sync, original)
    above = own_forward.mixin_above(original)
    if issubclass(original, nn.Sequential):
        return _derive(
            original, (above, original, *below), sync, original, forward=original.forward
        )
    return _derive(
        original,
        (above, original, own_forward.mixin_below(), *below),
        sync,
        original,
        forward=own_forward.checked_forward(original),
        _widens_statistics=issubclass(original, WithOptions),
    )


def _is_known(kind: type) -> bool:
    return kind in _OUR_CLASSES or kind in STOCK_CLASSES or foreign.adapter_for(kind) is not None


def _derive(
    original: Any, bases: tuple[type, ...], sync: bool, named_after: type, **members: Any
) -> type:
    def reduce(module: nn.Module, protocol: int) -> Any:
        if type(module) is not derived:
            return super(derived, module).__reduce_ex__(protocol)  # type: ignore[misc]
        return new_converted, (original, sync), module.__getstate__()

    members |= {"_original": original, "__reduce_ex__": reduce}
    for name in ("__module__", "__qualname__", "__doc__"):
        members[name] = getattr(named_after, name)
    if becomes := getattr(original, "cls_to_become", None):
        members["cls_to_become"] = converted_class(becomes, sync)
    derived = type(original)(named_after.__name__, bases, members)
    return derived


def new_converted(original: type, sync: bool) -> nn.Module:
    """An empty instance of a converted class. Pickles call this, since the class has no name."""
    kind = converted_class(original, sync)
    return kind.__new__(kind)


def frozen_form(norm: nn.Module) -> frozen.Form | None:
    """What a norm of a declared frozen class computes. None if it is no such norm, or no norm."""
    declared = next(filter(frozen.is_declared, original_class(class_of(norm)).__mro__), None)
    return None if declared is None else frozen.examine(norm, declared)


def why_unreachable(module: nn.Module) -> str | None:
    """Why changing the module's class would not bring its calls to our forward, or None."""
    kind = original_class(class_of(module))
    if not any(map(_is_known, kind.__mro__)):
        return "its class is not one that bn_ext knows (if it is frozen, see declare_frozen)"
    if "forward" in vars(module):
        return "its forward has been replaced on the instance"
    if isinstance(module, WithOptions | nn.Sequential):
        return None
    names = {*dir(kind), *(name for each in registries(module) for name in each)}
    if clashes := sorted(names & _RESERVED):
        return f"it has a {clashes[0]} of its own, and bn_ext needs that name"
    if any(map(frozen.is_declared, kind.__mro__)) and frozen_form(module) is None:
        return "its forward is not a plain frozen batch norm"
    return None
