"""The kernels as registered operators, which is how torch.compile reaches them.

`train` and `evaluate` are differentiable, and decompose into the other three. Those have no Python
autograd kernel, so a compiled graph pays for only one trip through the dispatcher.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import kernels
from .autograd import differentiate
from .call import Call
from .kernels import Gradients, Saved

_library = torch.library.Library("bn_ext", "DEF")
_ops = torch.ops.bn_ext

_OPERANDS = "Tensor input, Tensor? weight, Tensor? bias, Tensor? residual"
_UPDATED = "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? num_batches_tracked"
_READ = "Tensor? running_mean, Tensor? running_var, Tensor? num_batches_tracked"
_OPTIONS = (
    "Tensor? mask, Tensor? lengths, bool training, float? momentum, float eps, str? activation, "
    "float negative_slope, int channel_dim, int? ghost_batch_size, bool allow_single_element"
)


def _define(name: str, schema: str, make_kernel: Callable[[bool], Callable[..., Any]]) -> None:
    _library.define(
        name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    )
    _library.impl(name, make_kernel(True), "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"bn_ext::{name}", make_kernel(False), lib=_library)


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
        statistics, input, weight, bias, residual, *options = rest
        saved = input, weight, bias, residual, Call(None, None, None, *options), statistics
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
        operator = _ops.train_forward if call.training else _ops.evaluate_forward
        return operator.default(input, weight, bias, residual, *call)

    def backward(
        self, saved: Saved, grad_output: Tensor, needed: Sequence[bool], bias_dtype: torch.dtype
    ) -> Gradients:
        needed = needed[:4]
        *operands, call, statistics = saved
        options = call[Call._fields.index("mask") :]
        found = iter(
            _ops.backward.default(grad_output, needed, bias_dtype, statistics, *operands, *options)
        )
        return tuple(next(found) if need else None for need in needed)  # type: ignore[return-value]


def _differentiable(input: Tensor, weight: Any, bias: Any, residual: Any, *call: Any) -> Tensor:
    return differentiate(input, weight, bias, residual, Call(*call), _OperatorEngine())


for _name, _buffers in (("train", _UPDATED), ("evaluate", _READ)):
    _arguments = f"({_OPERANDS}, {_buffers}, {_OPTIONS})"
    _define(f"{_name}_forward", f"{_arguments} -> (Tensor, Tensor)", _forward_kernel)
    _library.define(f"{_name}{_arguments} -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(_name, _differentiable, "CompositeImplicitAutograd")
_define(
    "backward",
    "(Tensor grad_output, bool[] needed, ScalarType? bias_dtype, Tensor statistics, "
    f"{_OPERANDS}, {_OPTIONS}) -> Tensor[]",
    _backward_kernel,
)


def batch_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, call: Call
) -> Tensor:
    operator = torch.ops.bn_ext.train if call.training else torch.ops.bn_ext.evaluate
    return operator.default(input, weight, bias, residual, *call)
