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
from .registration import OPERANDS, define, library
from .sync_operators import TracedSyncEngine

# The name and size of the process group come last. The size is for the compiler's caches on disk.
ARGUMENTS = (*OPERANDS, *Call._fields, "group_name", "ranks")
ALONE = None, 1


def record(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    group: Any,
) -> Tensor | None:
    """Dynamo traces this, and then checks on each call whatever it saw here. So most of the work
    is left to the operator, which Dynamo does not look into.

    None means that the call has to run outside the graph.
    """
    is_unusual = state.is_exporting() or state.is_transforming() or state.has_dual_level()
    for each in (input, weight, bias, residual, *call):
        is_unusual = is_unusual or (isinstance(each, Tensor) and type(each) not in PLAIN_TYPES)
    if group is not None and (is_unusual or not _has_kernels(input.device)):
        return None
    if is_unusual or not isinstance(input, Tensor):
        return run_in_plain_torch(input, weight, bias, residual, call, compiling=True)
    if residual is not None or call.mask is not None or call.lengths is not None:
        check_extras(input, residual, call)
    peers = ALONE if group is None else (group.group_name, torch.distributed.get_world_size(group))
    operator = train if has_buffers_to_update(call) else evaluate
    return operator(input, weight, bias, residual, *call, *peers)


@state.constant_while_compiling
def _has_kernels(device: torch.device) -> bool:
    return device_obstacle(device) is None


def _decompose(input: Tensor, weight: Any, bias: Any, residual: Any, *rest: Any) -> Tensor:
    # Not at the top, since importing Inductor takes seconds.
    from . import inductor  # noqa: F401

    *fields, group_name, ranks = rest
    call, is_synchronized = Call._make(fields), group_name is not None
    # The compiler fuses inference into its neighbours, which beats a pass of our own.
    is_inference = not (call.training or torch.is_grad_enabled())
    # A compiled graph cannot recover from a refusal, so the arguments are checked now.
    if (
        not is_inference
        and _has_kernels(input.device)
        and is_ordinary(input, weight, bias, call, is_synchronized)
    ):
        engine = TracedSyncEngine(group_name, ranks) if is_synchronized else kernel_operators
        return differentiate(input, weight, bias, residual, call, engine)
    group = state.group_named(group_name)
    return run_in_plain_torch(input, weight, bias, residual, call, group, compiling=True)


train = define("train", "Tensor", mutates=True, trailing=", str? group_name, int ranks")
evaluate = define("evaluate", "Tensor", trailing=", str? group_name, int ranks")
for _operator in (train, evaluate):
    library.impl(_operator, _decompose, "CompositeImplicitAutograd")
