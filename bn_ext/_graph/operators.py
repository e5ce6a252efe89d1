"""A whole norm as one node of Dynamo's graph.

`train` may write the buffers, and `evaluate` takes every other call. Both are differentiable: they
decompose into the kernels' operators, or into PyTorch's where the compiler does better with those.
"""

import functools
from typing import Any

from torch import Tensor

from bn_ext._kernels import devices
from bn_ext._kernels.connection import draw_dropout_key
from bn_ext._ops import kernel_operators
from bn_ext._ops.autograd import differentiate
from bn_ext._ops.registration import OPERANDS, define, library
from bn_ext._ops.sync_operators import TracedSyncEngine
from bn_ext._reference import fusible
from bn_ext._reference import run as reference
from bn_ext._reference.surroundings import surround
from bn_ext._spec.call import Call, has_stock_statistics
from bn_ext._spec.checks import is_ordinary
from bn_ext._torch import compiler, distributed, modes

# After the call come the process group's name, its size for the compiler's caches on disk, and the
# flag of `update_flags.py`.
ARGUMENTS = (*OPERANDS, *Call._fields, "group_name", "ranks", "update_flag")
ALONE = None, 1, None

# On the CPU, the kernels repay the cost of calling them from this many elements on.
# docs/performance.md has the measurement.
KERNEL_ELEMENTS = 1 << 17


def _decompose(input: Tensor, weight: Any, bias: Any, residual: Any, *rest: Any) -> Tensor:
    *fields, group_name, ranks, update_flag = rest
    call, is_synchronized = Call._make(fields), group_name is not None
    # A compiled graph cannot recover from a refusal, so the arguments are checked now.
    has_kernels = (
        devices.device_obstacle(input.device) is None
        and not any(map(compiler.is_foreign_subclass, (weight, bias, residual, *call)))
        and is_ordinary(input, weight, bias, call, is_synchronized)
    )
    if has_kernels and (is_synchronized or not _compiler_does_better(input, call)):
        if call.dropout:
            call = call._replace(dropout_key=draw_dropout_key(device=input.device))
        engine = TracedSyncEngine(group_name, ranks) if is_synchronized else kernel_operators
        return differentiate(input, weight, bias, residual, call, engine)
    if has_kernels and call.training:
        given = {"weight": weight, "bias": bias, "call": call, "update_flag": update_flag}
        return surround(functools.partial(fusible.normalize, **given), input, residual, call)
    return reference.run(input, weight, bias, residual, call, distributed.group_named(group_name))


def _compiler_does_better(input: Tensor, call: Call) -> bool:
    """Whether operators that the compiler fuses with their neighbours beat the kernels."""
    # Its random numbers are slow, and it would take many passes for other statistics than stock's.
    if not modes.is_mode_tracing() or call.dropout or not has_stock_statistics(call):
        return False
    # Evaluation costs it no pass of its own.
    if not call.training:
        return True
    elements = compiler.size_hint(input.numel())
    channels = compiler.size_hint(input.shape[call.channel_dim])
    # Only the kernels are accurate for two values a channel.
    if elements is None or channels is None or elements <= 2 * channels:
        return False
    return not input.is_cpu or elements < KERNEL_ELEMENTS


_TRAILING = ", str? group_name, int ranks, Tensor? update_flag"
train = define("train", "Tensor", mutates=True, trailing=_TRAILING)
evaluate = define("evaluate", "Tensor", trailing=_TRAILING)
for _operator in (train, evaluate):
    library.impl(_operator, _decompose, "CompositeImplicitAutograd")
