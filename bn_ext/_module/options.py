"""A layer's options as attributes."""

from typing import Any, NoReturn

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from bn_ext import _interop
from bn_ext._spec.activations import Fused
from bn_ext._spec.call import OPTIONS, Call, as_field, as_option, check_options
from bn_ext._torch.modules import registries

_DEFAULTS = tuple(OPTIONS.values())
_ACTIVATION, _FROZEN, _DROPOUT = map(Call._fields.index, ("activation", "frozen", "dropout"))
# Where a pickle holds the options that differ from their defaults, by name.
_PICKLED = "_bn_ext_options"
_OPTIONS_OF_0_1 = tuple(OPTIONS)[: Call._fields.index("renorm")]


class _Option:
    """An option as an attribute. One that the layer had before it was converted takes priority."""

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
OWN_ATTRIBUTES = ("_option_values", "_has_options", "_pooled_moments", *_COPIES.values())


def watched(name: str) -> Any:
    """A property for `eps` or `num_features`, which raises if a known tool would misuse it."""
    copy = _COPIES[name]

    def get(layer: Any) -> Any:
        if is_dynamo_compiling():
            return getattr(layer, copy)
        _interop.check_reader(layer)
        # Someone else's frozen class may hold it as a constant of the class, or not at all.
        return vars(layer)[name] if name in vars(layer) else getattr(layer._original, name)

    def set(layer: Any, value: Any) -> None:
        vars(layer)[name] = vars(layer)[copy] = value

    return property(get, set)


class WithOptions(nn.Module):
    """The base of every layer and converted norm, which holds its options.

    They are kept in one tuple. The native module reads that at once, and no name in it can clash
    with an attribute of someone else's class.
    """

    _option_values = _DEFAULTS
    _has_options = False  # whether those differ from the defaults
    # The call's `pool`, inside `pool_statistics`.
    _pooled_moments: Tensor | None = None

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError("bn_ext does not support TorchScript. Call bn_ext.revert(model) first.")

    def _options_in_force(self, fused: Fused | None, dropout: float | None) -> tuple[Any, ...]:
        """The options of one call, with the activation and dropout of a container if it has any."""
        *options, own_dropout = self._option_values
        if dropout is None:
            dropout = own_dropout if self.training else 0.0
        return *(options if fused is None else (*fused, *options[2:])), dropout

    def _has_activation(self) -> bool:
        return self._option_values[_ACTIVATION] is not None

    def _is_frozen(self) -> bool:
        return self._option_values[_FROZEN]

    def _has_dropout(self) -> bool:
        return self._option_values[_DROPOUT] != 0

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
        self._derive_attributes()

    def _derive_attributes(self) -> None:
        """Sets the attributes that only Dynamo reads."""
        own = vars(self)
        own["_has_options"] = bool(self._changed_options())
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
        # Release 0.1.0 stored each of its options as an attribute.
        elif options is None:
            options = {name: state.pop(name) for name in _OPTIONS_OF_0_1 if name in state}
        super().__setstate__(state)
        vars(self)["_option_values"] = tuple(
            as_field(*each) for each in (OPTIONS | options).items()
        )
        self._derive_attributes()


for _name in OPTIONS:
    setattr(WithOptions, _name, _Option(_name))
