"""Folds a model, and checks what must hold of every folded copy."""

import copy
import re
import warnings

import torch
from torch import Tensor

import bn_ext
from bn_ext._convert.survey import norms_of
from bn_ext._torch.copies import contents, copy_of
from tests.support.parity import assert_identical


def with_random_statistics(model):
    """A new norm is nearly an identity, which any fold would get right."""
    for norm in norms_of(model).values():
        for name in ("weight", "bias", "running_mean", "running_var"):
            if (tensor := getattr(norm, name)) is not None:
                limits = (0.5, 1.5) if name in ("weight", "running_var") else (-0.5, 0.5)
                tensor.data.uniform_(*limits)
    return model


def assert_same_output(folded, model, *inputs, tolerance=1e-5):
    outputs = []
    for each in (folded, copy_of(model).eval()):
        with torch.no_grad(), torch.random.fork_rng([]):
            output = each(*copy.deepcopy(inputs))
        outputs.append([part for part in contents(output) if isinstance(part, Tensor)])
    assert outputs[1]
    for found, expected in zip(*outputs, strict=True):
        largest = expected.abs().max().item()
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * largest)


def checked_fold(model, *inputs, tolerance=1e-5):
    """The folded copy of the model with random statistics, and why each norm stayed, by name."""
    with_random_statistics(model)

    def state():
        modules = [(id(each), type(each), each.training) for each in model.modules()]
        return modules, copy.deepcopy([model.state_dict(), inputs, torch.get_rng_state()])

    modules, tensors = state()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        folded = bn_ext.fold(model, *inputs)
    assert state()[0] == modules
    assert_identical(state()[1], tensors)

    told = "\n".join(str(each.message) for each in caught if "bn_ext.fold" in str(each.message))
    reasons = dict(re.findall(r"^  (?:layer '(.*?)'|the layer): (.*)", told, re.MULTILINE))
    assert len(reasons) == len(norms_of(folded))
    for module in folded.modules():
        assert not module.training
        assert not any(each.__module__.startswith("bn_ext") for each in type(module).__mro__)
    # Other values than the example's, which fold has checked itself.
    others = [each.flip(-1) * 1.5 if each.is_floating_point() else each for each in inputs]
    assert_same_output(folded, model, *others, tolerance=tolerance)
    return folded, reasons
