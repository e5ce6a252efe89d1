"""The kernels with one collective between their reduce and apply sync_phases."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bn_ext import _collectives as collectives
from bn_ext import _kernels
from bn_ext._kernels.allocation import in_their_places
from bn_ext._ops import sync_phases
from bn_ext._spec.call import Call, without_buffers
from bn_ext._torch.modes import hidden_from_dispatch_modes


class SyncEngine:
    """The engine of an eager synchronized call. `sync_operators` has the one for graphs."""

    is_traced = False
    phases: Any = sync_phases

    def __init__(self, group: Any) -> None:
        self.group = group

    def gather(self, local: Tensor) -> Tensor:
        return collectives.gather(local, self.group)

    def total(self, local: Tensor) -> Tensor:
        return collectives.total(local, self.group)

    def surroundings(self) -> Any:
        # Selective checkpointing would replay the allocations and collectives, but not the kernels.
        is_unwatched = _kernels.module.is_unwatched()
        return contextlib.nullcontext() if is_unwatched else hidden_from_dispatch_modes()

    def forward(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        call: Call,
    ) -> tuple[Tensor, Tensor]:
        arguments = input, weight, bias, residual, call
        with self.surroundings():
            of_ranks = self.gather(self.phases.measure(*arguments))
            return self.phases.merge_and_apply(of_ranks, *arguments)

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
        gradient_sums: None,
        input_is_output: bool,
    ) -> tuple[Tensor | None, ...]:
        saved = input, weight, bias, residual, without_buffers(call)
        of_parameters = [False, needed[1], needed[2], False]
        of_elements = [needed[0], False, False, needed[3]]
        elements = []
        with self.surroundings():
            # The parameters' gradients stay local, for DDP or FSDP to average.
            sums, *parameters = self.phases.sum_gradients(
                grad_output, statistics, of_parameters, bias_dtype, *saved
            )
            # Even a rank that needs no gradient of its input takes part, since another may.
            sums = self.total(sums)
            if any(of_elements):
                elements = self.phases.apply_gradients(
                    grad_output, statistics, of_elements, bias_dtype, sums, False, *saved
                )
        grad_input, _, _, grad_residual = in_their_places(elements, of_elements)
        return grad_input, *in_their_places(parameters, of_parameters)[1:3], grad_residual
