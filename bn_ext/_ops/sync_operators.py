"""SyncBatchNorm inside a graph: its phases as operators, around functional collectives."""

import contextlib
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor

from bn_ext import _collectives as collectives
from bn_ext._kernels import allocation
from bn_ext._ops import kernel_operators, sync_phases
from bn_ext._ops.recomputation import as_in_first_pass, on_kernels
from bn_ext._ops.registration import GRADIENT_ARGUMENTS, define_kernel
from bn_ext._ops.sync_engine import SyncEngine
from bn_ext._spec.call import Call
from bn_ext._torch import checkpoints, compiler


def _measure_fake(input: Tensor, weight: Any, bias: Any, residual: Any, call: Call) -> Tensor:
    return allocation.new_statistics(input, call._replace(renorm=None, activation=None))


def _merge_kernel(of_ranks: Tensor, input: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *operands, call = rest

    def run(call: Call) -> tuple[Tensor, Tensor]:
        return sync_phases.merge_and_apply(of_ranks, input, *operands, call)  # type: ignore[call-arg]

    return as_in_first_pass(on_kernels(run), input, call, in_operator=True)


def _merge_fake(of_ranks: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return kernel_operators.forward_fake(*arguments)


def _sum_fake(
    grad_output: Tensor, statistics: Tensor, needed: Any, bias_dtype: Any, *saved: Any
) -> list[Tensor]:
    found = kernel_operators.gradients_fake(grad_output, statistics, needed, bias_dtype, *saved)
    return [allocation.new_gradient_sums(statistics), *found]


def _taking_a_call(operator: Any) -> Callable[..., Any]:
    return lambda *arguments: operator(*arguments[:-1], *arguments[-1])


_OPERATORS = {
    "measure": define_kernel("measure", "Tensor", sync_phases.measure, _measure_fake),
    "merge_and_apply": define_kernel(
        "merge_and_apply",
        "(Tensor, Tensor)",
        _merge_kernel,
        _merge_fake,
        mutates=True,
        leading="Tensor of_ranks, ",
    ),
    "sum_gradients": define_kernel(
        "sum_gradients",
        "Tensor[]",
        sync_phases.sum_gradients,
        _sum_fake,
        leading=GRADIENT_ARGUMENTS,
    ),
    "apply_gradients": kernel_operators.gradients,
}


class TracedSyncEngine(SyncEngine):
    is_traced = True
    phases = types.SimpleNamespace(
        **{name: _taking_a_call(each) for name, each in _OPERATORS.items()}
    )

    def __init__(self, group_name: str, ranks: int) -> None:
        self.group, self.ranks = group_name, ranks

    def gather(self, local: Tensor) -> Tensor:
        return collectives.gather_in_graph(local, self.group, self.ranks)

    def total(self, local: Tensor) -> Tensor:
        return collectives.total_in_graph(local, self.group, self.ranks)

    def surroundings(self) -> Any:
        # A recomputation would repeat the collective, and read the buffers as they are by then.
        is_checkpointed = checkpoints.is_in_traced_checkpoint()
        return compiler.never_recomputed() if is_checkpointed else contextlib.nullcontext()
