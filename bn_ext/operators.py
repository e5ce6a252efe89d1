"""The kernels as registered operators, which is how torch.compile reaches them.

`train` writes the buffers, and `evaluate` takes every call that does not. Both are differentiable,
and decompose into the other three. Those have no Python autograd kernel, so a compiled graph pays
for one trip through the dispatcher at most.
"""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import kernels
from .autograd import differentiate
from .call import Call, writes_buffers
from .checks import is_ordinary
from .dispatch import compiles_to_kernels
from .fallback import run_on_operators
from .kernels import Gradients, Saved

_library = torch.library.Library("bn_ext", "DEF")
# torch.compile's caches on disk know an operator by its name alone. With our source in the name,
# they cannot serve a graph that another release traced.
_SOURCES = sorted(Path(__file__).parent.rglob("*.py"))
_REVISION = f"v{zlib.crc32(b''.join(map(Path.read_bytes, _SOURCES))):08x}"

_OPERANDS = "Tensor input, Tensor? weight, Tensor? bias, Tensor? residual"
_UPDATED = "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? num_batches_tracked"
_READ = "Tensor? running_mean, Tensor? running_var, Tensor? num_batches_tracked"
_OPTIONS = (
    "Tensor? mask, Tensor? lengths, bool training, float? momentum, float eps, str? activation, "
    "float negative_slope, int channel_dim, int? ghost_batch_size, bool allow_single_element"
)


def _define(name: str, schema: str, *tags: torch.Tag) -> Any:
    _library.define(f"{name}.{_REVISION}{schema}", tags=(torch.Tag.pt2_compliant_tag, *tags))
    return getattr(getattr(torch.ops.bn_ext, name), _REVISION)


def _define_kernel(name: str, schema: str, make: Callable[[bool], Callable[..., Any]]) -> Any:
    operator = _define(name, schema, torch.Tag.flexible_layout)
    _library.impl(operator, make(True), "CompositeExplicitAutograd")
    _library.impl(operator, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(operator, make(False), lib=_library)
    return operator


def as_saved(
    statistics: Any, input: Any, weight: Any, bias: Any, residual: Any, *options: Any
) -> Saved:
    """From the last arguments of `backward`."""
    return input, weight, bias, residual, Call(None, None, None, *options), statistics


def _forward_kernel(run: bool) -> Callable[..., tuple[Tensor, Tensor]]:
    def kernel(input: Tensor, weight: Any, bias: Any, residual: Any, *fields: Any) -> Any:
        call = Call(*fields)
        results = kernels.new_output(input, call), kernels.new_table(input, call)
        if run:
            kernels.run_forward(input, weight, bias, residual, call, *results)
        return results

    return kernel


def _backward_kernel(run: bool) -> Callable[..., list[Tensor]]:
    def kernel(grad_output: Tensor, needed: list[bool], bias_dtype: Any, *rest: Any) -> Any:
        saved = as_saved(*rest)
        gradients = kernels.new_gradients(saved, needed, bias_dtype)
        if run:
            kernels.run_backward(saved, grad_output, gradients)
        return [gradient for gradient in gradients if gradient is not None]

    return kernel


class _OperatorEngine:
    traceable = True

    def forward(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        call: Call,
    ) -> tuple[Tensor, Tensor]:
        operator = train_forward if writes_buffers(call) else evaluate_forward
        return operator(input, weight, bias, residual, *call)

    def backward(
        self, saved: Saved, grad_output: Tensor, needed: Sequence[bool], bias_dtype: torch.dtype
    ) -> Gradients:
        needed = needed[:4]
        *operands, call, statistics = saved
        options = call[Call._fields.index("mask") :]
        results = backward(grad_output, needed, bias_dtype, statistics, *operands, *options)
        return kernels.as_gradients(results, needed)


def _decompose(input: Tensor, weight: Any, bias: Any, residual: Any, *fields: Any) -> Tensor:
    call = Call(*fields)
    # A compiled graph cannot recover from a refusal, so the arguments are checked now.
    if compiles_to_kernels(input, call.training) and is_ordinary(
        input, weight, bias, call, synchronized=False
    ):
        return differentiate(input, weight, bias, residual, call, _OperatorEngine())
    return run_on_operators(input, weight, bias, residual, call, compiling=True)


def _define_norm(name: str, buffers: str) -> tuple[Any, Any]:
    arguments = f"({_OPERANDS}, {buffers}, {_OPTIONS})"
    norm = _define(name, f"{arguments} -> Tensor")
    _library.impl(norm, _decompose, "CompositeImplicitAutograd")
    schema = f"{arguments} -> (Tensor, Tensor)"
    return norm, _define_kernel(f"{name}_forward", schema, _forward_kernel)


train, train_forward = _define_norm("train", _UPDATED)
evaluate, evaluate_forward = _define_norm("evaluate", _READ)
backward = _define_kernel(
    "backward",
    "(Tensor grad_output, bool[] needed, ScalarType? bias_dtype, Tensor statistics, "
    f"{_OPERANDS}, {_OPTIONS}) -> Tensor[]",
    _backward_kernel,
)
