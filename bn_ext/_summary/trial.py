"""Measures a model with stock's layers, and with each way to use ours."""

import dataclasses
import types
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from bn_ext._convert.conversion import convert, revert
from bn_ext._memory.block import save_memory
from bn_ext._summary import text
from bn_ext._summary.norms import describe_norms
from bn_ext._summary.step import Arguments, Step, held_and_peak_bytes, median_seconds
from bn_ext._torch.copies import copy_of
from bn_ext._torch.modes import Intercepting


class Cost(NamedTuple):
    """Of a forward and a backward. The bytes come on top of the model and its input."""

    seconds: float
    held_bytes: int  # between the two
    peak_bytes: int


@dataclasses.dataclass(frozen=True)
class Trial:
    """The cost of each way to run the model, by its line in the table."""

    ways: dict[str, Cost]
    notes: list[str]
    is_of_converted_copy: bool

    # These four are of the model as it is, or of its converted copy, and of stock.

    @property
    def seconds(self) -> float:
        return self._first_of_ours().seconds

    @property
    def kept_bytes(self) -> int:
        return self._first_of_ours().held_bytes

    @property
    def stock_seconds(self) -> float | None:
        return self.ways["stock"].seconds if "stock" in self.ways else None

    @property
    def stock_kept_bytes(self) -> int | None:
        return self.ways["stock"].held_bytes if "stock" in self.ways else None

    def _first_of_ours(self) -> Cost:
        return next(cost for way, cost in self.ways.items() if way != "stock")

    def __str__(self) -> str:
        stock = self.stock_seconds
        rows = [("way", "step", "held", "peak", "times as fast as stock" if stock else "")]
        for way, (seconds, held, peak) in self.ways.items():
            speed = f"{stock / seconds:.2f}" if stock else ""
            rows.append((way, text.duration(seconds), text.size(held), text.size(peak), speed))
        return "\n".join([text.table(rows), *self.notes])


def try_each_way(model: nn.Module, example: Arguments) -> Trial:
    is_converted = any(each.converted for each in describe_norms(model))
    # This first call also gives a lazy model the weights that all of its copies start from.
    model = copy_of(model)
    has_dropout = _drops_anything(model, example)
    steps, notes = {}, []
    with warnings.catch_warnings(action="ignore"):
        try:
            steps["stock"] = _warmed(Step(revert(copy_of(model)), example))
        except (TypeError, ValueError):  # a layer's options, or the extras of its calls
            notes.append("Stock cannot express this model.")
        for way, each in _conversions(model, is_converted).items():
            steps[way] = _warmed(Step(each, example))
        model = steps[way].model
        norms = [each for each in describe_norms(model, example) if each.reached]
        if norms:
            steps["  with save_memory()"] = _warmed(Step(model, example, block=save_memory))
        # The backend gains only where a container has left something to fuse.
        if any(not each.activation or (has_dropout and not each.dropout) for each in norms):
            way = 'backend="bn_ext"' + (" with fuse_dropout" if has_dropout else "")
            try:
                steps[way] = _warmed(Step(model, example, _compiled(model, has_dropout)))
            except RuntimeError:  # as all of the compiler's errors are
                notes.append("The backend is left out: the model did not compile as one graph.")
        memory = held_and_peak_bytes(list(steps.values()))
        seconds = median_seconds(list(steps.values()))
    ways = {
        way: Cost(time, *sizes) for way, time, sizes in zip(steps, seconds, memory, strict=True)
    }
    return Trial(ways, notes, not is_converted)


def _drops_anything(model: nn.Module, example: Arguments) -> bool:
    probabilities = []

    def dropout(input: Any, p: float, training: bool, inplace: bool) -> Any:
        probabilities.append(training and p)
        return F.dropout(input, p, training, inplace)

    with Intercepting(F.dropout, dropout):
        _warmed(Step(model, example))
    return any(probabilities) or any(each.dropout for each in describe_norms(model))


def _warmed(step: Step) -> Step:
    """A first step compiles and fills caches, which later ones do not pay for."""
    step.seconds()
    return step


def _conversions(model: nn.Module, is_converted: bool) -> dict[str, nn.Module]:
    """The converted model, and each further option of `convert` that changes what it fuses."""
    found = {"as it is": model} if is_converted else {}
    for option in ("fuse_activation", "fuse_dropout"):
        options: dict[str, Any] = {option: True}
        further = convert(copy_of(model), **options)
        if not found or describe_norms(further) != describe_norms(model):
            found[f"convert({option}=True)"] = model = further
    return found


def _compiled(model: nn.Module, with_dropout: bool) -> Callable[..., Any]:
    """Dynamo keeps a limited number of graphs with each code object. One graph on a new code
    object takes none of those that the user's own calls will need."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    new = types.FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    options: dict[str, Any] = {"fuse_dropout": with_dropout}
    return torch.compile(new, backend="bn_ext", fullgraph=True, dynamic=False, options=options)
