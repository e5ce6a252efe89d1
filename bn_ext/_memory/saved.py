"""What stands in for a tensor until backward, and how it gives the tensor back."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bn_ext._torch import autograd, memory


class Geometry(NamedTuple):
    size: torch.Size
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tensor.shape, tensor.stride(), tensor.storage_offset())  # type: ignore[arg-type]


class Saved:
    """A tensor that autograd or a recipe needs. It is held until `replace_by` gives a source."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Any = tensor
        self.version = memory.version_of(tensor)
        self.geometry: Any = None  # of a view of a followed value
        self.source: Callable[[], Tensor] | None = None
        self.original: Callable[[], Tensor | None] = lambda: None

    def hold_alias(self, original: Tensor | None = None) -> None:
        """Holds the tensor's memory and version, but neither the object nor its autograd node.

        `original` is the object that autograd would hold, and whose `.data` may yet be swapped.
        """
        if original is not None:
            self.original = weakref.ref(original)
        self.tensor = self.tensor.detach()

    def leave_to(self, hooks: autograd.Hooks | None) -> None:
        """Does what autograd would have done with the tensor, under these hooks or none."""
        if (original := self.original()) is not None:
            self.tensor = original
        if hooks is not None:
            pack, unpack = hooks
            with torch.no_grad():
                packed = pack(self.tensor)
            self.replace_by(Once(functools.partial(unpack, packed), stream_of(self.tensor)))

    def replace_by(self, source: Callable[[], Tensor] | None) -> None:
        self.tensor, self.source = None, source

    def get(self) -> Tensor:
        if self.source is not None:
            return self.source()
        # Under saved-tensor hooks, autograd leaves this check to them.
        if (version := memory.version_of(self.tensor)) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{self.tensor.type()} {list(self.tensor.shape)}] is at "
                f"version {version}; expected version {self.version} instead."
            )
        return self.tensor


def stream_of(tensor: Tensor) -> Any:
    """The current stream of the tensor's GPU, or None for any other device."""
    return torch.accelerator.current_stream(tensor.device) if tensor.is_cuda else None


class Once:
    """A tensor that is made once in each backward, however many ask for it.

    It is freed with the last of them, or under `retain_graph` at the end of that backward. It is
    made on forward's `stream`, where its ingredients are ready, and other streams wait for that.
    """

    def __init__(self, make: Callable[[], Tensor], stream: Any) -> None:
        self.make, self.stream = make, stream
        self.made: Tensor | None = None

    def __call__(self) -> Tensor:
        made = self.made
        if made is None:
            with contextlib.nullcontext() if self.stream is None else self.stream:
                made = self.make()
            if autograd.backward_number() != -1:
                self.made = made
                memory.after_backward(functools.partial(_forget, weakref.ref(self)))
        if self.stream is not None and (reader := stream_of(made)) != self.stream:
            reader.wait_stream(self.stream)
            made.record_stream(reader)
        return made


def _forget(reference: weakref.ref[Once]) -> None:
    if (once := reference()) is not None:
        once.made = None
