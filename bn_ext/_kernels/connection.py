"""Hands the native module what it needs of this package, and checks that the two agree."""

from typing import Any

from bn_ext._kernels.devices import device_obstacle
from bn_ext._ops.autograd import differentiate
from bn_ext._ops.recomputation import should_update
from bn_ext._spec.activations import ACTIVATIONS
from bn_ext._spec.call import Call
from bn_ext._torch import state
from bn_ext.layers import FusedBatchNorm


def connect(module: Any) -> None:
    declared = {"call_fields": Call._fields, "activations": tuple(ACTIVATIONS)}
    for name, expected in declared.items():
        if (built := getattr(module, name, None)) != expected:
            raise ImportError(
                f"bn_ext's native module was built from other sources: its {name} are {built}, "
                f"and Python's are {expected}. Build it again."
            )
    module.connect(
        call_type=Call,
        layer_type=FusedBatchNorm,
        engine=module,
        differentiate=differentiate,
        should_update=should_update,
        device_obstacle=device_obstacle,
        **state.for_the_native_module(),
    )
