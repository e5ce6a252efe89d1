"""Puts a norm into the graph that Dynamo is recording.

Dynamo traces this file, and then checks on each call whatever it saw here. So most of the work is
left to the operators, which it does not look into.
"""

from typing import Any

import torch
from torch import Tensor

from bn_ext import _collectives
from bn_ext._graph import fusion, operators, update_flags
from bn_ext._kernels import devices
from bn_ext._kernels.obstacles import PLAIN_TYPES
from bn_ext._reference import run as reference
from bn_ext._spec.call import Call, has_buffers_to_update, is_plain
from bn_ext._spec.checks import check_extras
from bn_ext._torch import compiler, distributed, modes, names


def record(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    group: Any,
) -> Tensor:
    """Adds the call to the graph. If it is synchronized, `can_synchronize` must allow that."""
    # The compiler's own passes know stock's evaluation, and may fold it into a weight.
    if (not call.training and is_plain(residual, call)) or not can_record(type(input)):
        return reference.run(input, weight, bias, residual, call)
    check_extras(input, residual, call)
    ranks = (None, 1) if group is None else (group.group_name, group.size())
    if not has_buffers_to_update(call):
        return operators.evaluate(input, weight, bias, residual, *call, *ranks, None)
    flag = getattr(update_flags, name_of(input.device), None) if call.update else None
    return operators.train(input, weight, bias, residual, *call, *ranks, flag)


@compiler.constant_while_compiling
def name_of(device: torch.device) -> str:
    """The name of the device's flag in `update_flags`."""
    return str(device)


@compiler.constant_while_compiling
def can_record(kind: type) -> bool:
    """Whether our operators can stand in the graph. Dynamo guards all that this depends on."""
    if names.KERNELS.missing or names.MODES.missing or names.GRAPHS.missing:
        return False
    if kind not in PLAIN_TYPES or modes.is_exporting():
        return False
    compiler.rewrite_before_autograd(fusion.NORMS, fusion.fuse_neighbours)
    return not (modes.is_transforming() or modes.has_dual_level())


@compiler.constant_while_compiling
def can_synchronize(kind: type, device: torch.device, group_name: str) -> bool:
    """Whether a synchronized call can stay in the graph."""
    if names.SYNC_IN_GRAPHS.missing or devices.device_obstacle(device) is not None:
        return False
    group = distributed.group_named(group_name)
    return can_record(kind) and _collectives.can_run_in_graph(group, device)
