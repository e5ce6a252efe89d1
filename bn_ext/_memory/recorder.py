"""Follows a norm's output through a forward, and has autograd keep a recipe in its place.

Saved-tensor hooks do the swapping. They look a tensor up by its storage and version, so a view is
found, and a tensor that has been changed or replaced is not. A function mode extends recipes over
activations, sums and products, and notices when a storage escapes version counting.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from bn_ext._memory import steps
from bn_ext._memory.kept import (
    AsItIs,
    Geometry,
    Ingredient,
    Once,
    Recipe,
    Recomputed,
    Source,
    Value,
)
from bn_ext._ops.autograd import needs_input
from bn_ext._spec.call import Call, without_buffers
from bn_ext._torch import (
    autograd,
    checkpoints,
    compiler,
    memory,
    modes,
    names,
)

# A longer chain of recipes ends in a kept tensor. Backward makes a whole chain at once, so this
# bounds its peak too.
_LONGEST_CHAIN = 6
# After one of these, memory can be written without a new version.
_ESCAPES = {
    *(Tensor.data.__get__, Tensor.data.__set__, Tensor.set_),  # type: ignore[attr-defined]
    *(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__cuda_array_interface__.__get__),  # type: ignore[attr-defined]
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage),
    *(getattr(torch.distributed, name, None) for name in ("all_reduce", "broadcast", "reduce")),
}


class _Saved:
    """What autograd holds. Inside a followed call, `source` is decided once the call returns."""

    source: Source

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Any = tensor


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested


class Recorder(modes.TransparentMode):
    def __init__(self, outer_hooks: autograd.Hooks | None) -> None:
        super().__init__()
        self.outer_hooks = outer_hooks
        self.values: weakref.WeakKeyDictionary[Any, Value] = weakref.WeakKeyDictionary()
        # The version at which each storage is being kept as it is.
        self.kept: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.undecided: list[_Saved] | None = None

    # The hooks.

    def pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(tensor)
        if self.undecided is None:
            with memory.without_function_modes():
                self._decide(saved)
        else:
            self.undecided.append(saved)
        return saved

    def unpack(self, saved: _Saved) -> Tensor:
        # A recipe holds the norm's input, which backward is about to free.
        if self.values:
            self.values.clear()
        with torch.no_grad(), memory.without_function_modes():
            return saved.source.get()

    def _decide(self, saved: _Saved) -> None:
        tensor, saved.tensor = saved.tensor, None
        if value := self._value_of(tensor):
            saved.source = Recomputed(value, Geometry.of(tensor))
        elif self.outer_hooks:
            pack, unpack = self.outer_hooks
            saved.source = Once(functools.partial(unpack, pack(tensor)), depth=0)
        else:
            # A result would form a cycle with its node. A parameter's `.data` may yet be swapped.
            saved.source = AsItIs(tensor if tensor.is_leaf else tensor.detach())
            if _is_plain(tensor):
                self.kept[tensor.untyped_storage()] = memory.version_of(tensor)

    @contextlib.contextmanager
    def _deferring(self) -> Iterator[list[_Saved]]:
        """An operator may save its result, which has no recipe until the operator returns."""
        found: list[_Saved] = []
        self.undecided = found
        try:
            yield found
        finally:
            self.undecided = None
            with memory.without_function_modes():
                for saved in found:
                    if saved.tensor is not None:
                        self._decide(saved)

    # The values.

    def _value_of(self, tensor: Any) -> Value | None:
        value = self.values.get(tensor.untyped_storage()) if _is_plain(tensor) else None
        if value is None or tensor.is_inference() or tensor.is_neg():
            return None
        is_same = value.version == memory.version_of(tensor) and value.dtype == tensor.dtype
        return value if is_same else None

    def _as_ingredient(self, tensor: Any) -> Source | None:
        """Only what costs no more memory: it has a recipe, or is being kept anyway."""
        if value := self._value_of(tensor):
            return Ingredient(value, Geometry.of(tensor))
        if not _is_plain(tensor) or tensor.is_inference():
            return None
        is_kept = self.kept.get(tensor.untyped_storage()) == memory.version_of(tensor)
        return AsItIs(tensor.detach()) if is_kept else None

    def _register(self, tensor: Tensor, recipe: Recipe | None) -> None:
        storage = tensor.untyped_storage()
        self.values.pop(storage, None)
        is_whole = tensor.nbytes == storage.nbytes() > 0
        if recipe is not None and recipe.depth <= _LONGEST_CHAIN and is_whole:
            self.values[storage] = Value(tensor, recipe)

    # The calls that are followed.

    def run_norm(
        self,
        run: Callable[..., Tensor],
        input: Tensor,
        weight: Any,
        bias: Any,
        residual: Any,
        *rest: Any,
    ) -> Tensor:
        operands = input, weight, bias, residual
        # While this mode is off, a later write to the output could go unseen.
        may_follow = self.undecided is None and modes.is_active(self)
        if not (may_follow and all(map(_is_ordinary, operands))):
            return run(*operands, *rest)
        # With this mode out of the way, the native module can take the call.
        hidden = (
            contextlib.nullcontext if modes.is_mode_watching() else memory.without_function_modes
        )
        with self._deferring() as found, hidden():
            output = run(*operands, *rest)
        with memory.without_function_modes():
            recorded = getattr(output.grad_fn, "recorded", None)
            needed = getattr(output.grad_fn, "needs_input_grad", ())
            if found and recorded and needs_input(recorded[0], needed):
                self._register(output, self._norm_recipe(found, *operands, *recorded[:2]))
        return output

    def _norm_recipe(
        self,
        found: list[_Saved],
        input: Tensor,
        weight: Any,
        bias: Any,
        residual: Any,
        call: Call,
        statistics: Tensor,
    ) -> Recipe | None:
        # The input is the first tensor that the norm saves.
        source = found[0].source if self.outer_hooks else AsItIs(input.detach())
        source = self._as_ingredient(input) or source
        addend = None if residual is None else self._as_ingredient(residual)
        if residual is not None and addend is None:
            return None
        weight, bias, mask, lengths = (
            None if each is None else each.detach().clone()
            for each in (weight, bias, call.mask, call.lengths)
        )
        call = without_buffers(call)._replace(mask=mask, lengths=lengths)
        return steps.Normalize(source, weight, bias, addend, call, statistics)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or func not in _WATCHED:
            return func(*args, **kwargs)
        return _watch(self, func, args, kwargs)

    def watch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in _ESCAPES:
            for each in (*args, *kwargs.values()):
                if _is_plain(each) and (value := self.values.pop(each.untyped_storage(), None)):
                    value.pin()
            return func(*args, **kwargs)
        count = 1 if func in steps.ACTIVATIONS else 2
        tensors, constants = args[:count], (*args[count:], *kwargs.values())
        is_followed = (
            current() is self
            and self.undecided is None
            and len(tensors) == count
            and torch.is_grad_enabled()
            and any(map(self._value_of, tensors))
            and not any(isinstance(each, Tensor) for each in constants)
        )
        sources: list[Any] = list(map(self._as_ingredient, tensors)) if is_followed else [None]
        if func in steps.PRODUCTS and is_followed and all(map(_needs_gradient, tensors)):
            # The product is about to keep both factors.
            sources = [
                own or AsItIs(each.detach()) for own, each in zip(sources, tensors, strict=True)
            ]
        if None in sources:
            return func(*args, **kwargs)
        with self._deferring() as found:
            result = func(*args, **kwargs)
            is_in_place = result is args[0]
            recipe = _as_one_pass(func, args, kwargs, sources, result) or steps.Elementwise(
                func, tuple(sources), args[count:], kwargs, is_in_place
            )
            # A kept tensor that has just been overwritten is no ingredient any more.
            is_spoiled = is_in_place and isinstance(sources[0], AsItIs)
            self._register(result, None if is_spoiled else recipe)
            for saved in found if is_in_place and count == 1 else ():
                # SiLU and others copy their argument for backward, before they overwrite it.
                if saved.tensor.untyped_storage() is not result.untyped_storage():
                    saved.source, saved.tensor = sources[0], None
        return result


_WATCHED = _ESCAPES | steps.ACTIVATIONS | steps.SUMS | steps.PRODUCTS
_watch = compiler.outside_compiled_graphs(Recorder.watch)
_pack = compiler.outside_compiled_graphs(Recorder.pack)
_unpack = compiler.outside_compiled_graphs(Recorder.unpack)


def _needs_gradient(operand: Any) -> bool:
    return _is_plain(operand) and operand.requires_grad


def _is_ordinary(operand: Any) -> bool:
    return operand is None or type(operand) in (Tensor, torch.nn.Parameter)


def _as_one_pass(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], sources: list[Any], result: Tensor
) -> Recipe | None:
    """The norm's own recipe, extended by this function, if the kernels can do that."""
    for index, source in enumerate(sources):
        value = source.value if isinstance(source, Ingredient) else None
        if value is None or not isinstance(norm := value.recipe, steps.Normalize):
            continue
        if source.geometry != value.geometry:
            continue
        if len(sources) == 1:
            return norm.then_activated(func, args, kwargs)
        other = args[1 - index]
        is_alike = (other.shape, other.dtype, other.device) == (
            value.geometry.size,
            value.dtype,
            result.device,
        )
        is_bare = func in steps.SUMS and not kwargs and len(args) == 2
        if is_alike and is_bare and (extended := norm.then_added(sources[1 - index], value.dtype)):
            return extended
    return None


def current() -> Recorder | None:
    """The recorder whose hooks take the tensors that are saved now."""
    hooks = autograd.saved_tensor_hooks()
    pack = None if hooks is None else hooks[0]
    return pack.args[0] if isinstance(pack, functools.partial) and pack.func is _pack else None


def followed(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a compiled graph with the recorder's mode on. Newer versions of Dynamo turn it off."""
    if (recorder := current()) is None or modes.is_active(recorder):
        return function(*arguments)
    with recorder:
        return function(*arguments)


@contextlib.contextmanager
def recording() -> Iterator[None]:
    # Inside a checkpoint nothing is kept anyway, and its second pass must save what the first did.
    is_lost = names.SAVE_MEMORY.missing or names.CHECKPOINTS.missing or names.MODES.missing
    if is_lost or current() is not None or checkpoints.is_in_non_reentrant_checkpoint():
        yield
        return
    # After a graph break Dynamo would compile it for one `func`, and reuse that for others.
    memory.never_compile_by_itself(Recorder.__torch_function__)
    recorder = Recorder(autograd.saved_tensor_hooks())
    hooks = functools.partial(_pack, recorder), functools.partial(_unpack, recorder)
    try:
        with torch.autograd.graph.saved_tensors_hooks(*hooks), recorder:
            yield
    finally:
        recorder.values.clear()
