"""Measures a model with our layers beside the same model with stock's."""

import copy
import dataclasses
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves as flatten
from torch.utils._pytree import tree_map_only as map_only

from bn_ext._convert.conversion import convert, revert
from bn_ext._module.options import WithOptions

_SECONDS = 2.0
_FEWEST_TURNS, _MOST_TURNS = 5, 200


@dataclasses.dataclass(frozen=True)
class Trial:
    """The seconds of a forward and backward, and the bytes kept between them, less parameters.

    Stock's are None if it cannot express the model.
    """

    seconds: float
    kept_bytes: int
    stock_seconds: float | None
    stock_kept_bytes: int | None
    is_of_converted_copy: bool

    def __str__(self) -> str:
        start = "Once converted, a" if self.is_of_converted_copy else "A"
        step, kept = (
            f"{start} step takes {self.seconds * 1e3:.3g} ms",
            f"{self.kept_bytes / 1e6:.3g} MB",
        )
        if self.stock_seconds is None or self.stock_kept_bytes is None:
            return f"{step} and keeps {kept} for backward. Stock cannot express this model."
        return (
            f"{step}, {self.stock_seconds / self.seconds:.2f} times as fast as stock, and keeps "
            f"{kept} for backward against {self.stock_kept_bytes / 1e6:.3g} MB."
        )


def compare_with_stock(
    model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]
) -> Trial:
    is_converted = any(isinstance(each, WithOptions) for each in model.modules())
    models = [_copy(model)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not is_converted:
            convert(models[0], fuse_activation=True)
    gpus = {each.device for each in (*model.parameters(), *model.buffers()) if each.is_cuda}
    with torch.random.fork_rng(gpus), torch.enable_grad():
        steps = [_Step(models[0], inputs, keywords, gpus)]
        kept = [steps[0].kept_bytes()]
        try:
            stock = _Step(revert(_copy(model)), inputs, keywords, gpus)
            kept.append(stock.kept_bytes())
            steps.append(stock)
        except (TypeError, ValueError):
            pass  # a layer's options, or the extras of its calls, are beyond stock
        seconds = _time_in_turns(steps)
    if len(steps) == 1:
        return Trial(seconds[0], kept[0], None, None, not is_converted)
    return Trial(seconds[0], kept[0], seconds[1], kept[1], not is_converted)


def _copy(model: nn.Module) -> nn.Module:
    """deepcopy refuses a process group, and the computed weight of a pruned layer."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if name == "process_group":
                memo[id(value)] = value
            elif isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo)


@dataclasses.dataclass
class _Step:
    model: nn.Module
    inputs: tuple[Any, ...]
    keywords: dict[str, Any]
    gpus: set[torch.device]

    def __call__(self) -> None:
        # The model may overwrite its input, and the caller's must get no gradient.
        inputs, keywords = map_only(
            Tensor,
            lambda each: each.detach().requires_grad_(each.requires_grad).clone(),
            (self.inputs, self.keywords),
        )
        self.model.zero_grad()
        outputs = flatten(self.model(*inputs, **keywords))
        outputs = [each for each in outputs if isinstance(each, Tensor) and each.requires_grad]
        if outputs:
            torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)))
        for gpu in self.gpus:
            torch.cuda.synchronize(gpu)

    def kept_bytes(self) -> int:
        """Each storage counts once."""
        sizes = {}

        def pack(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided:
                sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            self()
        for each in (*self.model.parameters(), *self.model.buffers()):
            sizes.pop(each.untyped_storage().data_ptr(), None)
        return sum(sizes.values())


def _time_in_turns(steps: list[Any]) -> list[float]:
    """Taking turns spreads a machine's noise over all of them."""
    times: list[list[float]] = [[] for _ in steps]
    # Synchronized ranks must all make the same number of steps.
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    end = time.perf_counter() + (0 if is_distributed else _SECONDS)
    for turn in range(_MOST_TURNS):
        if turn >= _FEWEST_TURNS and time.perf_counter() > end:
            break
        for step, own in list(zip(steps, times, strict=True))[:: 1 if turn % 2 else -1]:
            own.append(_seconds(step))
    return list(map(statistics.median, times))


def _seconds(step: Callable[[], None]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start
