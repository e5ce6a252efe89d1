"""A whole norm as one node of Dynamo's graph.

`train` may write the buffers, and `evaluate` takes every other call. Both are differentiable: they
decompose into `kernel_operators`, or into plain torch.
"""

from typing import Any

import torch
from torch import Tensor

from ..call import Call, has_buffers_to_update
from ..native.devices import device_obstacle
from ..plain.fallback import run_in_plain_torch
from ..private import state
from ..routing.autograd import differentiate
from ..routing.checks import check_extras, is_ordinary
from ..routing.obstacles import PLAIN_TYPES
from . import kernel_operators
from .registration import define, library


def record(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, call: Call
) -> Tensor:
    """Dynamo traces this, and then checks on each call whatever it saw here. So most of the work
    is left to the operator, which Dynamo does not look into."""
    is_unusual = state.is_exporting() or state.is_transforming() or state.has_dual_level()
    for each in (input, weight, bias, residual, *call):
        is_unusual = is_unusual or (isinstance(each, Tensor) and type(each) not in PLAIN_TYPES)
    if is_unusual or not isinstance(input, Tensor):
        return run_in_plain_torch(input, weight, bias, residual, call, compiling=True)
    if residual is not None or call.mask is not None or call.lengths is not None:
        check_extras(input, residual, call)
    return (train if has_buffers_to_update(call) else evaluate)(
        input, weight, bias, residual, *call
    )


def _decompose(input: Tensor, weight: Any, bias: Any, residual: Any, *fields: Any) -> Tensor:
    # Not at the top, since importing Inductor takes seconds.
    from . import inductor  # noqa: F401

    call = Call(*fields)
    # The compiler fuses inference into its neighbours, which beats a pass of our own.
    is_inference = not (call.training or torch.is_grad_enabled())
    # A compiled graph cannot recover from a refusal, so the arguments are checked now.
    if (
        not is_inference
        and device_obstacle(input.device) is None
        and is_ordinary(input, weight, bias, call, synchronized=False)
    ):
        return differentiate(input, weight, bias, residual, call, kernel_operators)
    return run_in_plain_torch(input, weight, bias, residual, call, compiling=True)


train = define("train", "Tensor", mutates=True)
evaluate = define("evaluate", "Tensor")
for _operator in (train, evaluate):
    library.impl(_operator, _decompose, "CompositeImplicitAutograd")
