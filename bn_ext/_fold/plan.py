"""Decides, from the record of a run, which norm may be folded into which layer."""

import collections
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bn_ext._fold.flow import Flow, Step, Value
from bn_ext._fold.weights import FUNCTIONS, TRANSPOSED


class Fold(NamedTuple):
    """A norm and the layer that takes over its work, by their names."""

    norm: str
    layer: str
    groups: int
    is_transposed: bool
    # The first of the layer's input channels that the norm feeds. None if the norm comes after it.
    start: int | None


class _Unsound(Exception):
    """Its message says why a fold could change what the model computes."""


class Plan:
    """`folds` must be applied in their order. `reasons` has the names of the norms that stay."""

    def __init__(self, flow: Flow) -> None:
        self.folds: list[Fold] = []
        self.reasons: dict[str, str] = {}
        self._flow, model = flow, flow.model
        self._names = {module: name for name, module in model.named_modules()}
        self._holders = collections.Counter(
            id(each)
            for _, module in model.named_modules(remove_duplicate=False)
            for each in _own_tensors(module)
        )
        self._skipped = self._skipped_by_caller()

        for norm, obstacle in flow.obstacles.items():
            if reason := obstacle or self._why_not_alone(norm):
                self.reasons[self._names[norm]] = reason
        steps = [each for each in flow.steps if each.function is None]
        steps = [each for each in steps if self._name(each) not in self.reasons]
        # In these orders, a second norm in a row can follow the first into the same layer.
        steps = self._fold_each(steps, self._into_layer_before)
        self._fold_each(steps[::-1], self._into_layer_after)

    def _name(self, step: Step) -> str:
        return self._names[step.callers[-1]]

    def _fold_each(self, norms: list[Step], find_fold: Any) -> list[Step]:
        """Returns the norms that are left."""
        left: list[Step] = []
        folded: set[Step] = set()
        for norm in norms:
            name = self._name(norm)
            try:
                _require(norm.channel_dim is not None, "it broadcasts or promotes its input")
                self.folds.append(find_fold(norm, folded))
                self.reasons.pop(name, None)
                folded.add(norm)
            except _Unsound as unsound:
                reasons = dict.fromkeys([self.reasons.get(name, str(unsound)), str(unsound)])
                self.reasons[name] = ", and ".join(reasons)
                left.append(norm)
        return left

    def _into_layer_before(self, norm: Step, folded: set[Step]) -> Fold:
        path, value = [norm], norm.args[0]
        while True:
            step = value.source
            is_layer = _is_layer(step)
            _require(is_layer or step in folded, "no Linear or convolution makes its input")
            _only_use(value, "its input")
            path.append(step)
            if is_layer:
                self._check_layer(path, value, norm.channel_dim)
                return self._fold(norm, step, None)
            _require(step.channel_dim == norm.channel_dim, "it follows a norm of another dimension")
            value = step.args[0]

    def _into_layer_after(self, norm: Step, folded: set[Step]) -> Fold:
        path, value, start = [norm], norm.output, 0
        dim: Any = norm.channel_dim
        while not _is_layer(step := _only_use(value, "its output")):
            start += _channel_offset(step, value, dim, folded)
            path.append(step)
            value = step.output
        path.append(step)
        name = self._name(step)
        self._check_layer(path, value, dim)
        _require(step.function not in TRANSPOSED, f"'{name}' after it is transposed")
        _require(not _pads_with_zeros(step), f"'{name}' pads its output with zeros")
        # Without the norm, its output is its input, and would change with it.
        steps, storage = self._flow.steps, norm.args[0].storage
        between = set(steps[steps.index(norm) : steps.index(step)]).difference(path)
        is_touched = any(each.storage is storage for other in between for each in other.inputs())
        _require(not is_touched, f"its input may be overwritten before '{name}' runs")
        return self._fold(norm, step, start)

    def _fold(self, norm: Step, layer: Step, start: int | None) -> Fold:
        groups, is_transposed = layer.argument(6, "groups", 1), layer.function in TRANSPOSED
        return Fold(self._name(norm), self._name(layer), groups, is_transposed, start)

    def _check_layer(self, path: list[Step], value: Value, channel_dim: int | None) -> None:
        """The path leads from a norm to a layer, which takes or gives `value`."""
        step = path[-1]
        name, layer = self._name(step), step.callers[-1]
        own = dict(layer.named_parameters(recurse=False))
        for position, role in enumerate(("weight", "bias"), 1):
            is_plain = type(own.get(role)) is nn.Parameter
            is_passed = is_plain and step.argument(position, role) is self._flow.value_of(own[role])
            _require(is_passed, f"the {role} of '{name}' is parametrized, computed or absent")
        is_regular = own["weight"].dim() >= 2 and own["bias"].dim() == 1
        _require(is_regular, f"'{name}' broadcasts its weight or bias")
        _require(self._flow.calls[layer] == 1, f"'{name}' is called more than once")
        _require(
            not self._is_shared([own["weight"], own["bias"]], 1),
            f"the weights of '{name}' are used elsewhere",
        )
        # The channels come just before the dimensions that a kernel slides along.
        sliding = own["weight"].dim() - 2
        is_aligned = channel_dim == len(value.shape) - sliding - 1
        _require(is_aligned, f"'{name}' acts on another dimension")
        for caller in _callers_along(path):
            skipped = self._skipped.get(caller)
            _require(not skipped, f"the example skips '{skipped}', whose branch may need '{name}'")

    def _why_not_alone(self, norm: nn.Module) -> str | None:
        if (calls := self._flow.calls[norm]) != 1:
            return "it is called more than once" if calls else "the example does not call it"
        return "its tensors are used elsewhere" if self._is_shared(_own_tensors(norm), 0) else None

    def _is_shared(self, tensors: list[Tensor], own_uses: int) -> bool:
        return any(
            self._holders[id(each)] > 1 or len(self._flow.value_of(each).uses) > own_uses
            for each in tensors
        )

    def _skipped_by_caller(self) -> dict[nn.Module, str]:
        """For each module that ran but left out one with weights, the name of that one.

        Such a module has a branch that the example does not take, such as a second head or a norm
        for another domain.
        """
        flow, found = self._flow, {}
        for module, name in self._names.items():
            tensors = _own_tensors(module)
            if not tensors or flow.calls[module] or any(flow.value_of(t).uses for t in tensors):
                continue
            parent = name
            while parent and not flow.calls[flow.model.get_submodule(parent)]:
                parent = parent.rpartition(".")[0]
            found[flow.model.get_submodule(parent)] = name
        return found


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise _Unsound(reason)


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _is_layer(step: Step | None) -> bool:
    return step is not None and step.function in FUNCTIONS and bool(step.callers)


def _only_use(value: Value, title: str) -> Step:
    _require(not value.is_watched, f"a hook watches {title}")
    _require(not value.is_kept, f"the model returns or stores {title}")
    _require(bool(value.uses), f"nothing is seen to use {title}")
    _require(len(value.uses) == 1, f"something else uses {title}")
    return value.uses[0]


def _channel_offset(step: Step, value: Value, dim: int, folded: set[Step]) -> int:
    """Where the step's output has the value's channels. It must commute with a scale and shift."""
    rank = len(value.shape)
    if step in folded and step.channel_dim == dim:
        return 0
    if step.function in (torch.cat, torch.concat) and "out" not in step.kwargs:
        parts = list(step.argument(0, "tensors"))
        is_regular = all(len(each.shape) == rank for each in parts)
        if is_regular and step.argument(1, "dim", step.kwargs.get("axis", 0)) % rank == dim:
            return sum(each.shape[dim] for each in parts[: parts.index(value)])
    if step.function is F.pad:
        is_constant = step.argument(2, "mode", "constant") == "constant"
        _require(not is_constant, "its output is padded with a constant")
        if len(step.argument(1, "pad")) // 2 < rank - dim:
            return 0
    raise _Unsound("no Linear or convolution takes its output")


def _pads_with_zeros(layer: Step) -> bool:
    padding = layer.argument(4, "padding", 0)
    if isinstance(padding, str):
        return padding == "same" and any(size > 1 for size in layer.argument(1, "weight").shape[2:])
    return any(padding) if isinstance(padding, tuple | list) else padding != 0


def _callers_along(path: list[Step]) -> list[nn.Module]:
    """The modules whose code handles a value on the path."""
    shared = [each for each in path[0].callers if all(each in step.callers for step in path)]
    return [each for step in path for each in step.callers if each not in shared[:-1]]
