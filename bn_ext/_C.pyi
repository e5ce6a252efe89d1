"""The native module, built from csrc/.

A table of statistics is float64 of shape (groups, 3, channels). Each ghost batch has a group with
its count, mean and biased variance. With `renorm`, as many groups again hold zeros, d and r. With
an activation or without training, a last group holds zeros, and forward's bias and weight.

A function that runs kernels checks every argument first, and raises `Refusal` before it writes
anything.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bn_ext._spec.activations import Fused
from bn_ext._spec.call import Call

type _Maybe = Tensor | None

class Refusal(ValueError): ...

call_fields: tuple[str, ...]
activations: tuple[str, ...]
cuda_architectures: str

def connect(**names: Any) -> None:
    """Takes what csrc/binding/package.h lists."""

def is_unwatched() -> bool:
    """Whether no mode, transform or tracer would miss a call that goes past the dispatcher."""

def try_layer(
    layer: torch.nn.Module,
    input: Tensor,
    mask: _Maybe,
    lengths: Tensor | Sequence[int] | None,
    residual: _Maybe,
    fused: Fused | None,
    dropout: float | None,
    differentiate: Callable[..., Tensor],
    /,
) -> _Maybe:
    """`try_call`, with the arguments that the layer holds. `fused` and `dropout` replace its."""

def try_call(
    input: Tensor,
    weight: _Maybe,
    bias: _Maybe,
    residual: _Maybe,
    call: Call,
    differentiate: Callable[..., Tensor],
    /,
) -> _Maybe:
    """The output of an ordinary eager call, with its autograd node. None for any other call."""

def forward(
    input: Tensor, weight: _Maybe, bias: _Maybe, residual: _Maybe, call: Call, /
) -> tuple[Tensor, Tensor]:
    """The output, and the statistics that it was normalized with."""

def infer(input: Tensor, weight: _Maybe, bias: _Maybe, residual: _Maybe, call: Call, /) -> Tensor:
    """The output alone."""

def reapply(
    input: Tensor,
    weight: _Maybe,
    bias: _Maybe,
    residual: _Maybe,
    call: Call,
    statistics: Tensor,
    /,
) -> Tensor:
    """Forward's output again, bit for bit, from its statistics. It reads no buffer."""

def update(
    input: Tensor, weight: _Maybe, bias: _Maybe, residual: _Maybe, call: Call, statistics: Tensor, /
) -> None:
    """Updates the buffers from the statistics of a forward that was not given them."""

def backward(
    input: Tensor,
    weight: _Maybe,
    bias: _Maybe,
    residual: _Maybe,
    call: Call,
    statistics: Tensor,
    grad_output: Tensor,
    needed: Sequence[bool],
    bias_dtype: torch.dtype | None,
    gradient_sums: _Maybe,
    input_is_output: bool,
    /,
) -> tuple[_Maybe, _Maybe, _Maybe, _Maybe]:
    """The `needed` gradients of the input, the weight, the bias and the residual.

    `gradient_sums` is for synchronization. A call that needs the gradient of neither the input nor
    the residual fills it, and any other call reads it. With `input_is_output`, the call is a ReLU
    under running statistics, and `input` is forward's output.
    """

def forward_into(
    input: Tensor,
    weight: _Maybe,
    bias: _Maybe,
    residual: _Maybe,
    call: Call,
    output: _Maybe,
    statistics: _Maybe,
    rank_statistics: _Maybe,
    /,
) -> None:
    """`forward` into the caller's tensors.

    Synchronization calls it twice: without `output`, and then with the statistics of every rank.
    """

def kernel_calls() -> int: ...
def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
def describe_plan(input: Tensor, output: Tensor, call: Call, threads: int, /) -> dict[str, int]: ...
def cuda_obstacle(device_index: int, /) -> tuple[str, str] | None:
    """The cause and the remedy, if the kernels cannot load on this GPU."""
