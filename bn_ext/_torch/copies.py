"""Copies of models and their inputs, to run without changing the originals."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from bn_ext._torch.modes import Intercepting


def copy_of[Original](original: Original) -> Original:
    """A deep copy. It also takes what deepcopy refuses: process groups, which it shares, lazy
    buffers, and computed tensors such as the weight of a pruned layer."""
    modules = original.modules() if isinstance(original, nn.Module) else ()
    groups = [vars(each).get("process_group") for each in modules]
    with Intercepting(Tensor.__deepcopy__, _copy_tensor):
        return copy.deepcopy(original, {id(each): each for each in groups})


def _copy_tensor(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    if isinstance(tensor, nn.UninitializedBuffer):
        return nn.UninitializedBuffer(tensor.requires_grad, tensor.device, tensor.dtype)  # type: ignore[arg-type]
    if tensor.requires_grad:
        # No leaf, so that a model may overwrite it.
        return tensor.detach().requires_grad_().clone()
    return tensor.__deepcopy__(memo)


def contents(value: Any, ancestors: tuple[int, ...] = ()) -> Iterator[Any]:
    """Everything inside a model's input or output, through containers and plain objects."""
    if id(value) in ancestors or isinstance(value, nn.Module | type):
        return
    if isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, tuple | list):
        parts = value  # type: ignore[assignment]
    elif hasattr(value, "__dict__") and not isinstance(value, Tensor):
        parts = vars(value).values()
    else:
        yield value
        return
    for part in parts:
        yield from contents(part, (*ancestors, id(value)))
