"""The values whose fate is still open, and the saved tensors that belong to each."""

import functools
from typing import Any

import torch
from torch import Tensor

from bn_ext._memory.saved import Saved
from bn_ext._memory.value import Fate, Ingredient, Recipe, Value, depth_of, mark
from bn_ext._torch import autograd, compiler, memory

# A longer chain of recipes ends in a kept tensor. Backward makes a whole chain at once, so this
# bounds its peak too.
_LONGEST_CHAIN = 6
# How many autograd nodes are searched for one that has saved an ingredient.
_LONGEST_SEARCH = 32


def storage_of(tensor: Tensor) -> Any:
    """The tensor's storage, or None if it has none, like a sparse or a batched tensor."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return None


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.is_floating_point() and not tensor.is_inference()


def pack_into(found: list[Saved], tensor: Tensor) -> Saved:
    with memory.without_function_modes():
        found.append(Saved(tensor))
    return found[-1]


@compiler.outside_compiled_graphs
def unpack(saved: Saved) -> Tensor:
    with torch.no_grad(), memory.without_function_modes():
        return saved.get()


class Ledger:
    """Function modes must be off around its methods."""

    def __init__(self, hooks: autograd.Hooks | None) -> None:
        self.hooks = hooks  # the user's, which get each tensor that is kept
        self.open: list[Value] = []  # each one after its ingredients
        self.by_storage: dict[Any, Value] = {}

    def add(self, tensor: Tensor, recipe: Recipe | None) -> Value | None:
        """Starts to follow a tensor, if torch can tell whether it gets written."""
        if not (_is_plain(tensor) and tensor.numel() and mark(tensor)):
            return None
        is_whole = tensor.nbytes == tensor.untyped_storage().nbytes()
        if recipe is not None and (depth_of(recipe) > _LONGEST_CHAIN or not is_whole):
            recipe = None
        value = Value(tensor, recipe, self.hooks)
        self.open.append(value)
        self.by_storage[value.storage] = value
        return value

    def value_of(self, tensor: Tensor) -> Value | None:
        value = self.by_storage.get(storage_of(tensor))
        return value if value is not None and value.has_view(tensor) else None

    def ingredient(self, tensor: Tensor, result: Tensor) -> Ingredient | None:
        """An operand of the call that made `result`, for its recipe."""
        value = self.value_of(tensor)
        if value is None and (value := self.add(tensor, None)) is not None:
            self._take_earlier_saves(value, tensor, result)
        return None if value is None else value.as_ingredient(tensor)

    def _take_earlier_saves(self, value: Value, tensor: Tensor, result: Tensor) -> None:
        """Takes over from the nodes between the two that saved `tensor` before we followed it."""
        nodes, first = [result.grad_fn], tensor.grad_fn
        for node in nodes:
            for slot, data in memory.saved_without_hooks(node):
                if storage_of(data) is value.storage and value.has_view(data):
                    found: list[Saved] = []
                    slot.register_hooks(functools.partial(pack_into, found), unpack)
                    value.save(found.pop(), data)
            if node is not None and node is not first and len(nodes) < _LONGEST_SEARCH:
                nodes += [each for each, _ in node.next_functions if each not in nodes]

    def file(self, saved: Saved, operands: list[Tensor]) -> None:
        """Hands what a call has saved to its value, or else leaves it as autograd would."""
        # Holding a result would form a cycle with its node.
        is_result = not (saved.tensor.is_leaf or any(saved.tensor is each for each in operands))
        if (value := self.value_of(saved.tensor)) is not None:
            value.save(saved, None if is_result else saved.tensor)
            return
        if is_result and self.hooks is None:
            saved.hold_alias()
        saved.leave_to(self.hooks)

    def give_up(self, value: Value) -> None:
        if self.by_storage.pop(value.storage, None) is not None:
            value.give_up()

    def note_overwritten(self, value: Value) -> None:
        del self.by_storage[value.storage]
        value.note_overwritten()

    def settle(self, is_last_chance: bool = False) -> None:
        for value in self.open:
            if value.fate is Fate.OPEN:
                value.settle(is_last_chance)
        self.open = [each for each in self.open if each.fate is Fate.OPEN]
        self.by_storage = {each.storage: each for each in self.open if each.storage is not None}
