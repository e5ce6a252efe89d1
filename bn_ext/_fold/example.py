"""Runs models on the user's example, and compares what they return."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from bn_ext._torch.copies import contents, copy_of


@dataclasses.dataclass
class Example:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, model: nn.Module, mode: Any = None) -> Any:
        """The model's output. Each run gets the same inputs and the same random numbers."""
        args, kwargs = copy_of((self.args, self.kwargs))
        gpus = {each.device for each in (*model.parameters(), *model.buffers()) if each.is_cuda}
        with (
            torch.random.fork_rng(gpus),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            mode or contextlib.nullcontext(),
        ):
            return model(*args, **kwargs)


class Reference:
    """What the original returns for the example."""

    def __init__(self, model: nn.Module, example: Example) -> None:
        self.example, self.expected = example, self._numbers(example.run(copy_of(model)))
        if not self.expected:
            raise ValueError("cannot fold this model: it returns no tensor to check the copy by")
        self.tolerance = _tolerance([*model.parameters(), *self.expected])

    def agrees_with(self, model: nn.Module) -> bool:
        try:
            found = self._numbers(self.example.run(copy_of(model)))
        except Exception:  # someone else's forward may need a module that is gone
            return False
        return len(found) == len(self.expected) and all(map(self._is_close, found, self.expected))

    @staticmethod
    def _numbers(output: Any) -> list[Tensor]:
        found = (each for each in contents(output) if _is_numeric(each))
        return [each.values() if each.is_nested else each for each in map(torch.as_tensor, found)]

    def _is_close(self, found: Tensor, expected: Tensor) -> bool:
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            return False
        found, expected = found.to_dense(), expected.to_dense()
        if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
            return torch.equal(found, expected)
        largest = expected.abs().nan_to_num(0, 0).max().item()
        return torch.allclose(found, expected, 0, self.tolerance * largest, equal_nan=True)


def _is_numeric(value: Any) -> bool:
    is_array = getattr(getattr(value, "dtype", None), "kind", "?") in "biufc"  # NumPy's kinds
    return is_array or isinstance(value, Tensor | int | float)


def _tolerance(tensors: list[Tensor]) -> float:
    """Half the digits of the coarsest arithmetic in use, as a part of an output's largest value."""
    dtypes = {torch.float64} | {each.dtype for each in tensors if each.is_floating_point()}
    for device in {each.device.type for each in tensors}:
        if torch.is_autocast_enabled(device):
            dtypes.add(torch.get_autocast_dtype(device))
        if device == "cuda" and torch.float32 in dtypes:
            dtypes.add(torch.float16)  # as many digits as TF32, which convolutions use by default
    return max(torch.finfo(each).eps for each in dtypes) ** 0.5
