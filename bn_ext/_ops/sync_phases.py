"""The kernels' work on either side of a collective."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bn_ext import _kernels
from bn_ext._collectives import refuse_uneven_join
from bn_ext._kernels import allocation
from bn_ext._spec.call import Call


def measure(input: Tensor, weight: Any, bias: Any, residual: Any, call: Call) -> Tensor:
    """This rank's statistics. No buffer changes, so a failed collective does no harm."""
    refuse_uneven_join()
    statistics = allocation.new_statistics(input, call)
    _kernels.module.forward_into(input, weight, bias, residual, call, None, statistics, None)
    return statistics if len(statistics) == 1 else statistics[:1].clone()


def merge_and_apply(
    of_ranks: Tensor, input: Tensor, weight: Any, bias: Any, residual: Any, call: Call
) -> tuple[Tensor, Tensor]:
    output, statistics = allocation.new_output(input, call), allocation.new_statistics(input, call)
    _kernels.module.forward_into(input, weight, bias, residual, call, output, statistics, of_ranks)
    return output, statistics


def sum_gradients(
    grad_output: Tensor,
    statistics: Tensor,
    needed: Sequence[bool],
    bias_dtype: torch.dtype | None,
    *saved: Any,
) -> list[Tensor]:
    """This rank's gradient sums, and then the `needed` gradients of the weight and the bias."""
    sums = allocation.new_gradient_sums(statistics)
    return [
        sums,
        *apply_gradients(grad_output, statistics, needed, bias_dtype, sums, False, *saved),
    ]


def apply_gradients(
    grad_output: Tensor,
    statistics: Tensor,
    needed: Sequence[bool],
    bias_dtype: torch.dtype | None,
    sums: Tensor | None,
    input_is_output: bool,
    *saved: Any,
) -> list[Tensor]:
    """The `needed` gradients. With `sums`, either the parameters' or the others', but not both."""
    arguments: Any = *saved, statistics, grad_output, needed, bias_dtype, sums, input_is_output
    found = _kernels.module.backward(*arguments)
    return [each for each in found if each is not None]
