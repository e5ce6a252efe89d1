"""The class that a module gets when it is converted.

For someone else's class, that is a new class of the same name which derives from both theirs and
ours. Ours comes between theirs and stock's in the order of resolution, so the module stays an
instance of its class, and its `super().forward` reaches our kernels.
"""

import functools
import inspect
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from bn_ext._convert import foreign
from bn_ext._convert.sequential import Sequential
from bn_ext._module.options import WithOptions
from bn_ext._torch.modules import StockBatchNorm, registries
from bn_ext.layers import STOCK_CLASSES, FusedBatchNorm, SyncBatchNorm

_OUR_CLASSES: dict[type, type] = {stock: ours for ours, stock in STOCK_CLASSES.items()} | {
    StockBatchNorm: FusedBatchNorm,
    nn.Sequential: Sequential,
}
_OUR_FORWARDS = {each.forward for each in (FusedBatchNorm, Sequential, *foreign.ADAPTERS.values())}
# What a converted layer gains, and its own class must not hide.
_RESERVED = {
    name
    for kind in (WithOptions, FusedBatchNorm, SyncBatchNorm)
    for name in vars(kind)
    if name.startswith("_") and not name.startswith("__") and not hasattr(nn.SyncBatchNorm, name)
}


def class_of(module: nn.Module) -> Any:
    """A parametrized module has a class of its own on top of this one."""
    return parametrize.type_before_parametrizations(module)


def set_class(module: nn.Module, kind: type) -> None:
    if parametrize.is_parametrized(module):
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(module))))
    module.__class__ = kind


def original_class(kind: type) -> type:
    """What `revert` gives. A user's subclass of one of our layers stays as it is."""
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
    base = next(filter(_is_known, original.__mro__[1:]), None)
    below = () if base is None else (converted_class(base, sync),)
    adapter = foreign.adapter_for(original)
    above = () if adapter is None else (adapter,)
    return _derive(original, (*above, original, *below), sync, named_after=original)


def _is_known(kind: type) -> bool:
    return kind in _OUR_CLASSES or kind in STOCK_CLASSES or foreign.adapter_for(kind) is not None


def _derive(original: Any, bases: tuple[type, ...], sync: bool, named_after: type) -> type:
    def reduce(module: nn.Module, protocol: int) -> Any:
        if type(module) is not derived:
            return super(derived, module).__reduce_ex__(protocol)  # type: ignore[misc]
        return new_converted, (original, sync), module.__getstate__()

    members: dict[str, Any] = {"_original": original, "__reduce_ex__": reduce}
    for name in ("__module__", "__qualname__", "__doc__"):
        members[name] = getattr(named_after, name)
    if becomes := getattr(original, "cls_to_become", None):
        members["cls_to_become"] = converted_class(becomes, sync)
    derived = type(original)(named_after.__name__, bases, members)
    return derived


def new_converted(original: type, sync: bool) -> nn.Module:
    """A derived class has no name to be pickled by. Pickles name this, so it stays here."""
    kind = converted_class(original, sync)
    return kind.__new__(kind)


def why_unreachable(module: nn.Module) -> str | None:
    """Why changing the module's class would not bring its calls to our forward, or None."""
    kind = original_class(class_of(module))
    if not any(map(_is_known, kind.__mro__)):
        return "its class is not one that bn_ext knows"
    if "forward" in vars(module):
        return "its forward has been replaced on the instance"
    if not isinstance(module, WithOptions | nn.Sequential):
        names = {*dir(kind), *(name for each in registries(module) for name in each)}
        if clashes := sorted(names & _RESERVED):
            return f"it has a {clashes[0]} of its own, and bn_ext needs that name"
    for each in converted_class(kind, False).__mro__:
        forward = vars(each).get("forward")
        if forward in _OUR_FORWARDS:
            break
        if forward is not None and not _calls_super(forward):
            return f"{each.__name__}.forward does not leave the work to super().forward"
    return None


def _calls_super(forward: Any) -> bool:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    names = set(code.co_names) if code else set()
    # `super(self.__class__, self)` would call itself, once a class derives from it.
    return {"super", "forward"} <= names and not names & {"batch_norm", "__class__"}
