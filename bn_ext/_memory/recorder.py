"""The function mode that follows a norm's output through a forward.

Our saved-tensor hooks are on only during a norm, or a call that is known to only read a followed
tensor. Any other call with such a tensor ends the following, and the rest are not touched.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from bn_ext._memory import readers, steps
from bn_ext._memory.ledger import Ledger, pack_into, storage_of, unpack
from bn_ext._memory.saved import Saved
from bn_ext._memory.value import Value
from bn_ext._ops.autograd import needs_input
from bn_ext._torch import autograd, checkpoints, compiler, memory, modes

_BACKWARDS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_ORDINARY = (Tensor, torch.nn.Parameter)


def _tensors_in(arguments: Iterable[Any]) -> list[Tensor]:
    found = []
    for each in arguments:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, list | tuple):
            found += _tensors_in(each)
    return found


class Recorder(modes.TransparentMode):
    def __init__(self, outer: "Recorder | None") -> None:
        super().__init__()
        self.ledger = Ledger(autograd.saved_tensor_hooks())
        self.outer = outer  # that of a block whose backward is running this one
        self.has_seen_a_norm = False
        self.is_in_norm = False

    def settle_all(self) -> None:
        with memory.without_function_modes():
            self.ledger.settle(is_last_chance=True)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or func in readers.METADATA or self.is_in_norm:
            return func(*args, **kwargs)
        if func in _BACKWARDS:
            self.settle_all()
        if not self.ledger.by_storage:
            return func(*args, **kwargs)
        with memory.without_function_modes():
            tensors = _tensors_in((*args, *kwargs.values()))
            values = self._untouched_values(tensors)
            count = steps.count_operands(func, args, kwargs) if values else 0
            is_in_place = bool(count) and steps.overwrites_first(func, kwargs)
            if values and not (
                all(type(each) in _ORDINARY for each in tensors)
                and (self._may_lose(args[0]) if is_in_place else readers.only_reads(func, kwargs))
            ):
                while values:
                    self.ledger.give_up(values.pop())
        if not (values and self._may_follow()):
            return func(*args, **kwargs)
        with self._saving(tensors[1:] if is_in_place else tensors, values) as found:
            result = func(*args, **kwargs)
            if count:
                with memory.without_function_modes():
                    self._record_step(func, args, kwargs, count, result, found)
        return result

    @compiler.outside_compiled_graphs
    def run_norm(self, run: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Calls `run(input, weight, bias, residual, ...)`, and gives its output a recipe."""
        self.has_seen_a_norm = True
        tensors = _tensors_in(arguments[:4])
        is_ordinary = all(type(each) in _ORDINARY for each in tensors)
        if not (is_ordinary and modes.is_active(self) and self._may_follow()):
            return run(*arguments)
        # With this mode out of the way, the native module can take the call.
        is_watched = modes.is_mode_watching()
        with memory.without_function_modes():
            self.ledger.settle()
            values = self._untouched_values(tensors)
        with self._saving(tensors, values) as found:
            self.is_in_norm = True
            try:
                with contextlib.nullcontext() if is_watched else memory.without_function_modes():
                    output = run(*arguments)
            finally:
                self.is_in_norm = False
            with memory.without_function_modes():
                self._record_norm(output, found, *arguments[:4])
        return output

    def _may_follow(self) -> bool:
        """Hooks inside the block take over. A checkpoint's second pass must match its first."""
        return (
            torch.is_grad_enabled()
            and autograd.saved_tensor_hooks() == self.ledger.hooks
            and not checkpoints.is_in_non_reentrant_checkpoint()
            and not (modes.is_transforming() or modes.has_dual_level() or modes.is_mode_tracing())
            and memory.allows_saved_tensor_hooks()
        )

    def _untouched_values(self, tensors: list[Tensor]) -> list[Value]:
        found = []
        for tensor in tensors:
            if (value := self.ledger.by_storage.get(storage_of(tensor))) is None:
                continue
            if value.is_untouched() and value.has_view(tensor):
                found.append(value)
            else:
                self.ledger.give_up(value)
        return found

    def _may_lose(self, tensor: Tensor) -> bool:
        """Whether a step may overwrite the tensor: it is a whole value that has a recipe."""
        value = self.ledger.value_of(tensor)
        if value is None or value.recipe is None or value.for_autograd:
            return False
        return tensor.nbytes == value.storage.nbytes() and self._may_follow()

    @contextlib.contextmanager
    def _saving(self, operands: list[Tensor], values: list[Value]) -> Iterator[list[Saved]]:
        """Collects what a call saves. That may be its result, which has no value until the end."""
        found: list[Saved] = []
        hooks = functools.partial(pack_into, found), unpack
        try:
            with torch.autograd.graph.saved_tensors_hooks(*hooks):
                yield found
            with memory.without_function_modes():
                for value in values:
                    if value.tensor is not None:
                        value.note_read()
        finally:
            with memory.without_function_modes():
                while found:
                    self.ledger.file(found.pop(0), operands)

    def _record_norm(
        self, output: Tensor, found: list[Saved], input: Any, weight: Any, bias: Any, residual: Any
    ) -> None:
        node: Any = output.grad_fn
        if not hasattr(node, "recorded"):
            return
        call, statistics, *_ = node.recorded
        recipe = None
        # A recipe must not hold an input that backward would otherwise be without.
        if needs_input(call, node.needs_input_grad) or self.ledger.value_of(input):
            operands = _tensors_in((input, residual))
            ingredients: Any = tuple(self.ledger.ingredient(each, output) for each in operands)
            if None not in ingredients:
                recipe = steps.Normalize.of(ingredients, weight, bias, call, statistics)
        self._add_result(output, recipe, found)

    def _record_step(
        self, func: Any, args: Any, kwargs: Any, count: int, result: Tensor, found: list[Saved]
    ) -> None:
        ingredients: Any = tuple(self.ledger.ingredient(each, result) for each in args[:count])
        is_known = None not in ingredients
        recipe = steps.recipe_of(func, args, kwargs, ingredients) if is_known else None
        if result is args[0]:
            self.ledger.note_overwritten(ingredients[0].value)
            # SiLU and others copy their argument for backward, before they overwrite it.
            for saved in found:
                if storage_of(saved.tensor) is not storage_of(result):
                    self.ledger.add(saved.tensor, steps.Elementwise(ingredients, Tensor.detach))
        self._add_result(result, recipe, found)

    def _add_result(self, result: Tensor, recipe: Any, found: list[Saved]) -> None:
        """Without a recipe, a result that is being saved can still be an ingredient."""
        storage = storage_of(result)
        if recipe is not None or any(storage_of(each.tensor) is storage for each in found):
            self.ledger.add(result, recipe)
