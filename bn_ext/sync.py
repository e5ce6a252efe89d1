"""The kernels with one collective between their reduce and apply phases."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import collectives, kernels
from .call import Call
from .kernels import Gradients, Saved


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
        output = kernels.new_output(input, call)
        statistics = kernels.new_table(input, call)
        kernels.run_forward(input, weight, bias, residual, call, None, statistics)
        # The buffers change only after this, so a failed collective leaves them as they were.
        of_ranks = collectives.gather(statistics, self.group)
        kernels.run_forward(input, weight, bias, residual, call, output, statistics, of_ranks)
        return output, statistics

    def backward(
        self, saved: Saved, grad_output: Tensor, needed: Sequence[bool], bias_dtype: torch.dtype
    ) -> Gradients:
        gradients = kernels.new_gradients(saved, needed, bias_dtype)
        grad_input, grad_weight, grad_bias, grad_residual = gradients
        statistics = saved[-1]
        sums = statistics.new_empty(1, 2, statistics.shape[2])
        # The parameters' gradients stay local, for DDP or FSDP to average.
        kernels.run_backward(saved, grad_output, (None, grad_weight, grad_bias, None), sums)
        # Even a rank that needs no gradient of its input takes part, since another may.
        collectives.add_in_place(sums, self.group)
        if grad_input is not None or grad_residual is not None:
            kernels.run_backward(saved, grad_output, (grad_input, None, None, grad_residual), sums)
        return gradients
