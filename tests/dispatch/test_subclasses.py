"""Tensor subclasses with ordinary storage run on the kernels, and see what stock shows them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bn_ext
from tests.support.parity import assert_same_gradients, assert_same_state, twins
from tests.support.targets import on_kernels


class Tagged(torch.Tensor):
    pass


class Unwatched(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class Scaled(torch.Tensor):
    """Changes a batch norm's input and output."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is not F.batch_norm:
            return super().__torch_function__(func, types, args, kwargs)
        return func(args[0].as_subclass(torch.Tensor) * 3, *args[1:], **kwargs).as_subclass(cls) + 1


class OwnNorm(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.batch_norm:
            return args[0] * kwargs["weight"] + kwargs["bias"]
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", [Tagged, Unwatched, Scaled, OwnNorm])
def test_a_step_is_stocks(path, kind, training, momentum):
    layers = nn.BatchNorm1d(3, momentum=momentum), nn.ReLU(inplace=True)
    ours, stock = twins(nn.Sequential(*layers).train(training), path)
    input, found = path.randn(5, 3), []
    for model in (stock, bn_ext.convert(ours, fuse_activation=True)):
        leaf = input.clone().requires_grad_()
        with bn_ext.explain() as explanation:
            output = model(leaf.as_subclass(kind))
            output.sin().sum().backward()
        found.append((type(output), output.as_subclass(torch.Tensor), leaf.grad))
    assert explanation.kernel_calls == 2 * (kind is not OwnNorm) and not explanation.fallbacks
    assert found[0][0] is found[1][0]
    torch.testing.assert_close(found[0][1:], found[1][1:])
    assert_same_gradients(ours, stock)
    assert_same_state(ours, stock)


def test_the_extras(path):
    layer = bn_ext.BatchNorm1d(3, activation="relu", device=path.device)
    input, mask = path.randn(9, 3), path.randn(9) > -1
    tagged = {"mask": mask.as_subclass(Tagged), "residual": input.as_subclass(Tagged)}
    with on_kernels(2):
        output, expected = layer(tagged["residual"], **tagged), layer(input, mask, residual=input)
    assert type(output) is Tagged and torch.equal(output, expected)
    with pytest.raises(TypeError, match="OwnNorm has a batch norm of its own"):
        layer(input.as_subclass(OwnNorm))
    assert layer.num_batches_tracked == 2
