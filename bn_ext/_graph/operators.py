"""A whole norm as one node of Dynamo's graph.

`train` may write the buffers, and `evaluate` takes every other call. Both are differentiable: they
decompose into `kernel_operators`, or into plain torch.
"""

from typing import Any

import torch
from torch import Tensor

from bn_ext._graph.inductor import extension
from bn_ext._kernels.devices import device_obstacle
from bn_ext._ops import kernel_operators
from bn_ext._ops.autograd import differentiate
from bn_ext._ops.obstacles import PLAIN_TYPES
from bn_ext._ops.registration import OPERANDS, define, library
from bn_ext._ops.sync_operators import TracedSyncEngine
from bn_ext._reference.fallback import run_in_plain_torch
from bn_ext._spec.call import Call, has_buffers_to_update
from bn_ext._spec.checks import check_extras, is_ordinary
from bn_ext._torch import names, state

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
    if not _can_record(type(input), input.device if group is not None else None):
        if group is not None:
            return None
        return run_in_plain_torch(input, weight, bias, residual, call, compiling=True)
    if residual is not None or call.mask is not None or call.lengths is not None:
        check_extras(input, residual, call)
    operator = train if has_buffers_to_update(call) else evaluate
    if group is None:
        return operator(input, weight, bias, residual, *call, None, 1)
    ranks = torch.distributed.get_world_size(group)
    return operator(input, weight, bias, residual, *call, group.group_name, ranks)


@state.constant_while_compiling
def _can_record(kind: type, synchronized_device: torch.device | None) -> bool:
    """Dynamo has guards of its own for all that this depends on."""
    if names.MISSING or state.is_exporting() or state.is_transforming() or state.has_dual_level():
        return False
    has_kernels = synchronized_device is None or device_obstacle(synchronized_device) is None
    return has_kernels and kind in PLAIN_TYPES


def _decompose(input: Tensor, weight: Any, bias: Any, residual: Any, *rest: Any) -> Tensor:
    extension.extend()
    *fields, group_name, ranks = rest
    call, is_synchronized = Call._make(fields), group_name is not None
    # The compiler fuses inference into its neighbours, which beats a pass of our own.
    is_inference = not (call.training or torch.is_grad_enabled())
    # A compiled graph cannot recover from a refusal, so the arguments are checked now.
    if (
        not is_inference
        and device_obstacle(input.device) is None
        and not any(map(state.is_foreign_subclass, (weight, bias, residual, *call)))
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
