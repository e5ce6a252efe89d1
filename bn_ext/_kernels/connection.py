"""Checks that the native module agrees with this package, and tells it what it needs to know."""

import functools
from typing import Any

import torch
from torch.autograd import forward_ad

from bn_ext._kernels import devices
from bn_ext._spec.activations import ACTIVATIONS
from bn_ext._spec.call import Call
from bn_ext._torch import autograd, compiler, modes, names

# The dropout key of a call, given `device=`. Drawn with an operator of torch's, it follows
# `manual_seed`, checkpoints, the compiler and CUDA graphs.
draw_dropout_key = functools.partial(torch.randint, 2**62, (2,))


def connect(module: Any) -> None:
    declared = {"call_fields": Call._fields, "activations": tuple(ACTIVATIONS)}
    for name, expected in declared.items():
        if (built := getattr(module, name, None)) != expected:
            raise ImportError(
                f"bn_ext's native module was built from other sources: its {name} are {built}, "
                f"and Python's are {expected}. Build it again."
            )
    alarms = [modes.dispatch_mode_count, modes.has_function_mode, modes.is_transforming]
    alarms += filter(None, [modes.is_jit_tracing])
    module.connect(
        call_type=Call,
        checked_gpus=devices.checked_gpus,
        draw_dropout_key=draw_dropout_key,
        alarms=[lambda: True] if names.KERNELS.missing else alarms,
        forward_ad=forward_ad,
        backward_number=autograd.backward_number,
        is_outside_functions=autograd.is_outside_functions,
        top_hooks=autograd.top_hooks,
        empty_strided_cpu=compiler.empty_strided_cpu,
    )
