"""The kernels with one collective between their reduce and apply phases."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import native
from ..call import Call
from ..native import results
from ..private.state import hidden_from_dispatch_modes
from . import collectives


def _unseen() -> Any:
    """Selective checkpointing would replay the allocations and collectives, but not the kernels."""
    return (
        contextlib.nullcontext() if native.module.is_unwatched() else hidden_from_dispatch_modes()
    )


@dataclasses.dataclass
class SyncEngine:
    group: Any

    def forward(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        call: Call,
    ) -> tuple[Tensor, Tensor]:
        operands = input, weight, bias, residual
        with _unseen():
            output, statistics = (
                results.new_output(input, call),
                results.new_statistics(input, call),
            )
            native.module.forward_into(*operands, call, None, statistics, None)
            # The buffers change only after this, so a failed collective leaves them as they were.
            of_ranks = collectives.gather(statistics, self.group)
            native.module.forward_into(*operands, call, output, statistics, of_ranks)
        return output, statistics

    def backward(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        call: Call,
        statistics: Tensor,
        grad_output: Tensor,
        needed: Sequence[bool],
        bias_dtype: torch.dtype | None,
        _: None,
    ) -> tuple[Tensor | None, ...]:
        arguments = input, weight, bias, residual, call, statistics, grad_output
        of_parameters = False, needed[1], needed[2], False
        of_elements = needed[0], False, False, needed[3]
        grad_input = grad_residual = None
        with _unseen():
            sums = statistics.new_empty(1, 2, statistics.shape[2])
            # The parameters' gradients stay local, for DDP or FSDP to average.
            local = native.module.backward(*arguments, of_parameters, bias_dtype, sums)
            # Even a rank that needs no gradient of its input takes part, since another may.
            collectives.add_in_place(sums, self.group)
            if any(of_elements):
                found = native.module.backward(*arguments, of_elements, bias_dtype, sums)
                grad_input, grad_residual = found[0], found[3]
        return grad_input, local[1], local[2], grad_residual
