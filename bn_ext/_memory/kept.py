"""What autograd holds in place of a saved tensor, and how each kind gives the tensor back.

Under saved-tensor hooks autograd no longer checks for changes in place, so these do.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from bn_ext._torch import autograd, memory


class Source(Protocol):
    # The longest chain of recipes that `get` may have to run.
    depth: int

    def get(self) -> Tensor: ...


def _check_version(tensor: Tensor, expected: int) -> None:
    if (version := memory.version_of(tensor)) != expected:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: it is at version {version}; expected version {expected} instead."
        )


class AsItIs:
    depth = 0

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, memory.version_of(tensor)

    def get(self) -> Tensor:
        _check_version(self.tensor, self.version)
        return self.tensor


class Once:
    """A tensor that is made once in each backward, however many ask for it.

    It is freed with the last of them, or under `retain_graph` at the end of that backward.
    """

    def __init__(self, make: Callable[[], Tensor], depth: int) -> None:
        self.make, self.depth = make, depth
        self.made: Tensor | None = None

    def get(self) -> Tensor:
        made = self.made
        if made is None:
            made = self.make()
            if autograd.backward_number() != -1:
                self.made = made
                memory.after_backward(functools.partial(_forget, weakref.ref(self)))
        return made


def _forget(reference: weakref.ref[Once]) -> None:
    if (once := reference()) is not None:
        once.made = None


class Geometry(NamedTuple):
    size: torch.Size
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tensor.shape, tensor.stride(), tensor.storage_offset())  # type: ignore[arg-type]


class Recipe(Protocol):
    @property
    def depth(self) -> int: ...

    def __call__(self) -> Tensor: ...


class Value:
    """What one storage held at one version, with the recipe that makes it again."""

    def __init__(self, tensor: Tensor, recipe: Recipe) -> None:
        geometry = Geometry.of(tensor)
        self.recipe, self.geometry, self.dtype = recipe, geometry, tensor.dtype
        self.version = memory.version_of(tensor)
        self.whole = Once(lambda: _laid_out(recipe(), geometry), recipe.depth)
        self.storage: Callable[[], Any] = weakref.ref(tensor.untyped_storage())
        # It shares the tensor's version counter, but not its memory.
        self.witness = tensor.detach()
        self.witness.data = tensor.new_empty(0)

    def pin(self) -> None:
        """Keeps the storage after all, since it may now change without a new version."""
        storage = self.storage()
        self.storage = lambda: storage


def _laid_out(tensor: Tensor, geometry: Geometry) -> Tensor:
    if tensor.stride() == geometry.stride:
        return tensor
    return tensor.new_empty_strided(geometry.size, geometry.stride).copy_(tensor)


class Ingredient:
    """A view of a value, for another recipe. What happens to the original later does not matter."""

    def __init__(self, value: Value, geometry: Geometry) -> None:
        self.value, self.geometry, self.depth = value, geometry, value.recipe.depth

    def get(self) -> Tensor:
        whole = self.value.whole.get()
        return whole if self.geometry == self.value.geometry else whole.as_strided(*self.geometry)


class Recomputed(Ingredient):
    """A view of a value that an operator has saved, which must behave as the original would."""

    def get(self) -> Tensor:
        value = self.value
        _check_version(value.witness, value.version)
        storage = value.storage()
        if storage is None or not storage.nbytes():
            return super().get()
        size, stride, offset = self.geometry
        return value.witness.new_empty(0).set_(storage, offset, size, stride)
