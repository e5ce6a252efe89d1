"""Runs a model once, and records where each tensor came from and went."""

import collections
import contextlib
import dataclasses
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from bn_ext._convert import survey
from bn_ext._fold import norms
from bn_ext._fold.example import Example
from bn_ext._torch.modules import only_runs_forward
from bn_ext._torch.tensors import leaves

# These read none of a tensor's values.
_METADATA = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "is_cuda", "is_nested", "requires_grad")
    ),
}
_STOCK_LAYERS = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_CONVERSIONS = (Tensor.contiguous, Tensor.to, Tensor.float)
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor, from the step that made it until one that overwrites it."""

    tensor: weakref.ref[Tensor]
    shape: tuple[int, ...]
    storage: Any
    source: "Step | None"
    uses: "list[Step]" = dataclasses.field(default_factory=list)
    is_watched: bool = False  # by a hook
    is_kept: bool = False  # after the run, as an output or in an attribute


@dataclasses.dataclass(eq=False)
class Step:
    """A call of a torch function, or a norm's scale and shift. Its tensors appear as values."""

    function: Any  # None for a norm
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    callers: tuple[nn.Module, ...]  # the modules that were running, the innermost last
    output: Any = None
    channel_dim: int | None = None  # of a norm

    def inputs(self) -> list[Value]:
        return [each for each in leaves((self.args, self.kwargs)) if isinstance(each, Value)]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


class Flow(TorchFunctionMode):
    """The record of one run. `model` is a copy of `original`, and is of no other use afterwards."""

    def __init__(self, model: nn.Module, original: nn.Module, example: Example) -> None:
        super().__init__()
        self.model = model
        self.steps: list[Step] = []
        self.calls: collections.Counter[nn.Module] = collections.Counter()
        self.hooked = {each for each in model.modules() if not only_runs_forward(each)}
        self.obstacles = {
            each: norms.why_not_affine(each) for each in survey.norms_of(model).values()
        }
        self._values: dict[int, Value] = {}
        self._callers: list[nn.Module] = []
        self._is_paused = False
        self._originals = {id(each) for each in (*original.parameters(), *original.buffers())}
        for name, module in model.named_modules():
            vars(module)["forward"] = self._recording_forward(name, module)
        output = example.run(model, self)
        # A cycle of garbage must not pass for a use. Collecting is slow, and seldom needed.
        inner = [each for each in self._values.values() if each.source and len(each.uses) == 1]
        if any(each.tensor() is not None for each in inner):
            gc.collect()
        for value in self._values.values():
            value.is_kept = value.tensor() is not None
        del output  # only now, so that its tensors count as kept

    def value_of(self, tensor: Tensor) -> Value:
        value = self._values.get(id(tensor))
        return value if value and value.tensor() is tensor else self._new_value(tensor, None)

    def _new_value(self, tensor: Tensor, source: Step | None) -> Value:
        try:
            shape, storage = tuple(tensor.shape), tensor.untyped_storage()
        except RuntimeError:  # it is sparse or nested, or under a transform
            shape, storage = (), None
        self._values[id(tensor)] = Value(weakref.ref(tensor), shape, storage, source)
        return self._values[id(tensor)]

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(id(each) in self._originals for each in leaves((args, kwargs))):
            raise ValueError(
                "cannot fold this model: a copy of it still uses the original's tensors, as "
                "through a closure"
            )
        output = func(*args, **kwargs)
        if not (self._is_paused or func in _METADATA or _is_idle(func, args, kwargs, output)):
            self._record(func, args, kwargs, output)
        return output

    def _record(self, function: Any, args: Any, kwargs: Any, output: Any) -> Step:
        def as_value(each: Any) -> Any:
            return self.value_of(each) if isinstance(each, Tensor) else each

        step = Step(function, *map_aggregate((args, kwargs), as_value), tuple(self._callers))
        for value in step.inputs():
            value.uses.append(step)
        if isinstance(output, Tensor):
            step.output = self._new_value(output, step)
        self.steps.append(step)
        return step

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _recording_forward(self, name: str, module: nn.Module) -> Callable[..., Any]:
        inner = module.forward
        if self.obstacles.get(module, "no norm") is None:
            inner = functools.partial(self._run_norm, module, *norms.surroundings(module))
            module._set_options({"activation": None})  # type: ignore[operator]

        @functools.wraps(module.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            given = [each for each in (*args, *kwargs.values()) if each is not None]
            if norms.has_known_forward(module) and len(given) > 1:
                raise ValueError(
                    f"cannot fold {survey.title(name)}: stock takes no mask, lengths or residual"
                )
            if isinstance(module, _STOCK_LAYERS) and module.bias is None:
                self._add_bias(module)
            self.calls[module] += 1
            self._callers.append(module)
            try:
                output = inner(*args, **kwargs)
            finally:
                self._callers.pop()
            if module in self.hooked:
                self._mark_as_watched((args, kwargs, output))
            return output

        return forward

    def _add_bias(self, layer: Any) -> None:
        """Folding will add one, and only a run shows whether a subclass's forward would use it."""
        size = layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
        with self._paused():
            if type(layer.weight) is nn.Parameter and layer.weight.is_floating_point():
                layer.bias = nn.Parameter(layer.weight.new_zeros(size))

    def _mark_as_watched(self, values: Any) -> None:
        with self._paused():
            for each in leaves(values):
                if isinstance(each, Tensor):
                    self.value_of(each).is_watched = True

    def _run_norm(
        self, norm: Any, before: list[nn.Module], after: list[nn.Module], *args: Any, **kwargs: Any
    ) -> Tensor:
        """The norm's forward, with its scale and shift as one step."""
        x = next(each for each in (*args, *kwargs.values()) if each is not None)
        for module in before:
            x = module(x)
        with self._paused():
            y = norm._normalize(x)
            self._record(None, (x,), {}, y).channel_dim = norms.channel_dim(norm, x)
        for module in after:
            y = module(y)
        return y


def _is_idle(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> bool:
    """Whether the call gave its input back, and would for any values."""
    is_idle_dropout = function in _DROPOUTS and not (kwargs["training"] and kwargs["p"])
    return (is_idle_dropout or function in _CONVERSIONS) and output is args[0]
