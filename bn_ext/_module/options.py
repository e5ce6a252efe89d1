"""A layer's options as attributes."""

import sys
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from bn_ext import _interop as tools
from bn_ext._spec.call import OPTIONS, Call, as_field, as_option, check_options
from bn_ext._torch.modules import registries

_DEFAULTS = tuple(OPTIONS.values())
_ACTIVATION = Call._fields.index("activation")
# Where a pickle holds the options that differ from their defaults, by name.
_PICKLED = "_bn_ext_options"


class _Option:
    """It gives way to an attribute of that name which the layer had before it was converted."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, layer: Any, owner: type | None = None) -> Any:
        if layer is None:
            return self
        for registry in registries(layer):
            if self.name in registry:
                return registry[self.name]
        return as_option(getattr(Call(*layer._option_values), self.name))

    def __set__(self, layer: Any, value: Any) -> None:
        if self.name in vars(layer):
            vars(layer)[self.name] = value
        else:
            layer._set_options({self.name: value})

    def __delete__(self, layer: Any) -> None:
        if self.name not in vars(layer):
            raise AttributeError(f"the option {self.name} cannot be deleted")
        del vars(layer)[self.name]


# The attributes that tools read as they rebuild a layer, each with the name of a copy of it. The
# Dynamo of torch 2.11 recurses without end if a property reads its own name from `__dict__`.
_COPIES = {"num_features": "_traced_num_features", "eps": "_traced_eps"}
# What a layer holds beyond stock's attributes.
OWN_ATTRIBUTES = ("_option_values", *_COPIES.values())


def watched(name: str) -> Any:
    """Such an attribute as a property, which is our chance to object."""
    copy = _COPIES[name]

    def get(layer: Any) -> Any:
        if is_dynamo_compiling():
            return getattr(layer, copy)
        tools.check_reader(layer, sys._getframe(1))
        try:
            return vars(layer)[name]
        except KeyError:
            raise AttributeError(name) from None

    def set(layer: Any, value: Any) -> None:
        vars(layer)[name] = vars(layer)[copy] = value

    return property(get, set)


class WithOptions(nn.Module):
    """Keeps the options in one tuple. The native module reads that at once, Dynamo guards it at
    once, and no name in it can clash with an attribute of someone else's class."""

    _option_values = _DEFAULTS

    def _has_activation(self) -> bool:
        return self._option_values[_ACTIVATION] is not None

    def _changed_options(self) -> dict[str, Any]:
        values = zip(OPTIONS, map(as_option, self._option_values), strict=True)
        return {name: value for name, value in values if value != OPTIONS[name]}

    def _check_options(self, options: dict[str, Any]) -> None:
        check_options(options)

    def _set_options(self, options: dict[str, Any]) -> None:
        self._check_options(options)
        vars(self)["_option_values"] = tuple(
            as_field(name, options[name]) if name in options else field
            for name, field in zip(OPTIONS, self._option_values, strict=True)
        )
        self._copy_watched_attributes()

    def _copy_watched_attributes(self) -> None:
        own = vars(self)
        own.update({copy: own[name] for name, copy in _COPIES.items() if name in own})

    def options_beyond_stock(self) -> dict[str, Any]:
        """The options in use that change what the layer computes."""
        options = self._changed_options()
        options.pop("negative_slope", None)
        return options

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        for name in OWN_ATTRIBUTES:
            state.pop(name, None)
        return state | {_PICKLED: self._changed_options()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        options = state.pop(_PICKLED, None)
        # A subclass may pickle its dictionary as it is.
        if "_option_values" in state:
            options = dict(zip(OPTIONS, map(as_option, state["_option_values"]), strict=False))
        # Release 0.1.0 stored each option as an attribute.
        elif options is None:
            options = {name: state.pop(name) for name in OPTIONS if name in state}
        super().__setstate__(state)
        vars(self)["_option_values"] = tuple(
            as_field(*each) for each in (OPTIONS | options).items()
        )
        self._copy_watched_attributes()


for _name in OPTIONS:
    setattr(WithOptions, _name, _Option(_name))
