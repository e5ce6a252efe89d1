"""PyTorch's own samples for batch norm, run against our function and layers."""

import copy

import pytest
import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

import bn_ext
from tests.support.parity import assert_same_state
from tests.support.targets import on_kernels

DTYPES = [torch.float32, torch.float64]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.mark.parametrize("dtype", DTYPES)
def test_op_db(path, dtype):
    entry = next(each for each in op_db if each.name == "nn.functional.batch_norm")
    samples = list(entry.sample_inputs(path.device, dtype, requires_grad=True))
    assert len(samples) > 5
    with bn_ext.explain() as explanation:
        for sample in samples:
            found = []
            for function in (bn_ext.batch_norm, nn.functional.batch_norm):
                arguments = copy.deepcopy((sample.input, *sample.args))
                tensors = [each for each in arguments if torch.is_tensor(each)]
                output = function(*arguments, **sample.kwargs)
                output.sin().sum().backward()
                found.append([output, *tensors, *(each.grad for each in tensors)])
            torch.testing.assert_close(*found, equal_nan=True, **CLOSE)
    assert explanation.kernel_calls > len(samples)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"])
def test_module_db(path, name, dtype, training):
    entry = next(each for each in module_db if each.module_cls is getattr(nn, name))
    samples = entry.module_inputs_func(entry, path.device, dtype, True, training)
    assert len(samples) > 3
    for sample in samples:
        built, inputs = sample.constructor_input, sample.forward_input.args
        ours, stock = (
            getattr(package, name)(*built.args, **built.kwargs)
            .to(path.device, dtype)
            .train(training)
            for package in (bn_ext, nn)
        )
        with on_kernels(2):
            found = [
                (output := layer(*inputs), torch.autograd.grad(output.sin().sum(), inputs))
                for layer in (ours, stock)
            ]
        torch.testing.assert_close(*found, **CLOSE)
        assert_same_state(ours, stock)
