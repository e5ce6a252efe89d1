"""Seeded random calls: shapes, tails, strides, dtypes and extras in any combination."""

import pytest
import torch

from bn_ext import _kernels
from bn_ext._kernels import allocation
from bn_ext._spec.call import Call, as_field
from tests.support.layouts import LAYOUTS
from tests.support.parity import DTYPES, assert_identical, check_step
from tests.support.random_calls import random_calls


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("with_extras", [False, True], ids=["plain", "extras"])
def test_random_calls(any_target, with_extras, seed):
    size = (12, 20_000) if any_target.simulated else (25, 100_000)
    for shape, call in random_calls(seed, *size, with_extras):
        check_step(any_target, shape, **call)


@pytest.mark.parametrize("seed", range(4))
def test_the_input_gradient_may_overwrite_the_output_gradient(cpu, set_threads, seed):
    """Compiled code has it so."""
    set_threads(2)
    for shape, options in random_calls(seed, 25, 300_000, with_extras=True):
        dtype, parameter_dtype = DTYPES[options["dtypes"]]
        fields = {name: options[name] for name in options.keys() & Call._fields}
        fields["renorm"] = as_field("renorm", fields.get("renorm"))
        weight, bias, mean, var = torch.rand(4, shape[options["channel_dim"]]).to(parameter_dtype)
        call = Call(running_mean=mean, running_var=var, **fields)._replace(
            allow_single_element=True
        )
        input, residual = (LAYOUTS[options["layout"]](torch.randn(shape).to(dtype)) for _ in "ab")
        operands = input, weight, bias, residual if options["residual"] else None
        saved = *operands, call, _kernels.module.forward(*operands, call)[1]
        needed = True, True, True, options["residual"]
        gradients = allocation.new_gradients(input, weight, call, needed, parameter_dtype)
        expected = _kernels.module.backward(
            *saved, gradients[0].normal_(), needed, parameter_dtype, None
        )
        _kernels.module.backward_into(*saved, gradients[0], *gradients, None)
        assert_identical(gradients, expected)
