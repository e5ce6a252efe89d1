"""The native module, built from csrc/.

A table of statistics is float64 of shape (ghost batches, 3, channels): the count, the mean and the
biased variance. A function that runs kernels checks every argument first, and raises `Refusal`
before it writes anything.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from bn_ext._spec.activations import Fused
from bn_ext._spec.call import Call

_Maybe: TypeAlias = Tensor | None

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
    /,
) -> _Maybe:
    """`try_call`, with the arguments that the layer holds. `fused` replaces its activation."""

def try_call(
    input: Tensor, weight: _Maybe, bias: _Maybe, residual: _Maybe, call: Call, /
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
    /,
) -> tuple[_Maybe, _Maybe, _Maybe, _Maybe]:
    """The `needed` gradients of the input, the weight, the bias and the residual.

    `gradient_sums` is for synchronization. A call that needs the gradient of neither the input nor
    the residual fills it, and any other call reads it.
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

def backward_into(
    input: Tensor,
    weight: _Maybe,
    bias: _Maybe,
    residual: _Maybe,
    call: Call,
    statistics: Tensor,
    grad_output: Tensor,
    grad_input: _Maybe,
    grad_weight: _Maybe,
    grad_bias: _Maybe,
    grad_residual: _Maybe,
    gradient_sums: _Maybe,
    /,
) -> None:
    """`backward` into the caller's tensors. `grad_input` may be `grad_output`."""

def kernel_calls() -> int: ...
def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
def describe_plan(input: Tensor, output: Tensor, call: Call, threads: int, /) -> dict[str, int]: ...
def cuda_obstacle(device_index: int, /) -> tuple[str, str] | None:
    """The cause and the remedy, if the kernels cannot load on this GPU."""

def force_launch_mode(mode: str | None, /) -> None:
    """For benchmarks: "owned", "cooperative" or "staged", in place of the planner's choice."""
