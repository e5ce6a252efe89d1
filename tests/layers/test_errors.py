"""Bad input gets a clear error, changes nothing, and never crashes the process."""

import copy
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bn_ext
from bn_ext import _kernels
from bn_ext._spec.activations import activate
from bn_ext._spec.call import BUFFERS, Call
from tests.support.parity import assert_identical, randomized, twins

BAD_INPUTS = {
    "one dimension": lambda x: x[0],
    "four dimensions": lambda x: x[..., None, None],
    "one value a channel": lambda x: x[:1],
    "one value a channel in 3D": lambda x: x[:1, :, None],
    "too few channels": lambda x: x[:, :3],
    "too many channels": lambda x: x.repeat(1, 2),
    "integers": lambda x: x.long(),
    "complex": lambda x: x.cfloat(),
    "float64": lambda x: x.double(),
    "sparse": lambda x: x.to_sparse(),
    "not a tensor": lambda x: x.tolist(),
}


def outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize("name", BAD_INPUTS)
def test_bad_input_raises_what_stock_raises(path, name):
    ours, stock = twins(nn.BatchNorm1d(4), path)
    before = copy.deepcopy(ours.state_dict())
    input = BAD_INPUTS[name](path.randn(6, 4))
    expected = outcome(stock, input)
    assert isinstance(expected, tuple) and outcome(ours, input) == expected
    assert_identical(ours.state_dict(), before)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: {"eps": -1.0},
        lambda x: {"eps": 0.0},
        lambda x: {"eps": -1.0, "training": False},
        lambda x: {"eps": "small"},
        lambda x: {"momentum": "fast"},
        lambda x: {"weight": x[0, :3]},
        lambda x: {"weight": x[:1]},
        lambda x: {"weight": x[0].double()},
        lambda x: {"weight": 2.0},
        lambda x: {"bias": x[0].half()},
        lambda x: {"bias": x[0].to("meta")},
        lambda x: {"running_var": None},
        lambda x: {"running_var": x[0].long()},
        lambda x: {"running_mean": None, "running_var": None, "training": False},
        lambda x: {"running_mean": x[0].clone().requires_grad_()},
        lambda x: {"input": x[:, :0], "running_mean": None, "running_var": None},
    ],
)
def test_odd_arguments_end_as_in_stock(path, change):
    input = path.randn(6, 4, requires_grad=True)
    found = []
    for function in (bn_ext.batch_norm, F.batch_norm):
        mean, var = torch.ones(2, 4, device=path.device)
        call = {"input": input, "running_mean": mean, "running_var": var, "training": True}
        found.append(outcome(function, **call | change(input.detach())))
    if isinstance(found[1], tuple):
        assert isinstance(found[0], tuple) and found[0][0] is found[1][0]
    else:
        torch.testing.assert_close(*found)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("extras", "message"),
    [
        (lambda x: {"mask": x[:, 0, :4] > 0}, r"mask must have shape \(2, 5\)"),
        (lambda x: {"mask": x > 0}, r"mask must have shape \(2, 5\)"),
        (lambda x: {"mask": x[:, 0]}, "mask must have dtype torch.bool.*additive"),
        (lambda x: {"mask": x[0, 0] > 0}, r"mask must have shape \(2, 5\)"),
        (lambda x: {"mask": (x[:, 0] > 0).to("meta")}, "mask must be on device"),
        (lambda x: {"mask": [[True] * 5] * 2}, "mask must be a tensor"),
        (lambda x: {"mask": x[:, 0] > 0, "lengths": [1, 2]}, "either a mask or lengths"),
        (lambda x: {"lengths": [1, 2, 3]}, r"lengths must have shape \(2,\)"),
        (lambda x: {"lengths": x[:, 0, 0]}, "lengths must be integers"),
        (lambda x: {"residual": x[:1]}, r"residual must have shape \(2, 3, 5\)"),
        (lambda x: {"residual": x.double()}, "residual must have dtype torch.float32"),
        (lambda x: {"residual": x.to("meta")}, "residual must be on device"),
        (lambda x: {"residual": 1.0}, "residual must be a tensor"),
    ],
)
def test_bad_extras_are_named(path, extras, message, training):
    layer = randomized(bn_ext.BatchNorm1d(3, device=path.device)).train(training)
    before = copy.deepcopy(layer.state_dict())
    input = path.randn(2, 3, 5)
    with pytest.raises((TypeError, ValueError), match=message):
        layer(input, **extras(input))
    assert_identical(layer.state_dict(), before)


@pytest.mark.parametrize(
    "option",
    [
        {"activation": "tanh"},
        {"ghost_batch_size": 1},
        {"ghost_batch_size": 2.5},
        {"channel_dim": 0},
        {"renorm": (0.5, 1)},
        {"renorm": (2, -1)},
        {"renorm": 3},
        {"dropout": -0.1},
        {"dropout": 1.5},
        {"dropout": float("nan")},
    ],
    ids=str,
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        bn_ext.BatchNorm1d(3, **option)
    with pytest.raises(ValueError, match=next(iter(option))):
        bn_ext.batch_norm(torch.randn(4, 3), None, None, training=True, **option)


def test_the_function_class_has_no_second_path():
    with pytest.raises(ValueError, match="no kernels for meta"):
        bn_ext.BatchNormFunction.apply(torch.randn(4, 3, device="meta"), None, None, training=True)
    with pytest.raises(ValueError, match=r"weight does not have the shape \(3\)"):
        bn_ext.BatchNormFunction.apply(torch.randn(4, 3), None, None, torch.ones(2), training=True)


def test_a_lazily_negated_tensor_means_its_values(path):
    ours, stock = twins(nn.BatchNorm1d(4), path)
    input, gradient = torch.view_as_complex(path.randn(2, 9, 4, 2)).conj().imag
    assert input.is_neg() and gradient.is_neg()
    torch.testing.assert_close(ours(input), stock(input.resolve_neg()))
    plain = input.resolve_neg().requires_grad_()
    found = [torch.autograd.grad(layer(plain), plain, gradient) for layer in (ours, stock)]
    torch.testing.assert_close(*found)


def test_a_gradient_of_implicit_zeros(path):
    input = path.randn(9, 4, requires_grad=True)
    bn_ext.BatchNorm1d(4, device=path.device)(input).sgn().sum().backward()
    assert not input.grad.any()


def test_a_tensor_at_an_odd_address(cpu):
    input = torch.frombuffer(bytearray(4 * 50 * 20 + 1), dtype=torch.float32, offset=1).view(50, 20)
    clean = torch.randn(50, 20)
    input.view(torch.uint8).copy_(clean.view(torch.uint8))
    assert_identical(bn_ext.BatchNorm1d(20)(input), bn_ext.BatchNorm1d(20)(clean))


@pytest.mark.parametrize("offset", [0, 8])
@pytest.mark.parametrize("victim", ["input", "weight"])
def test_a_tensor_whose_storage_was_freed(path, victim, offset):
    arguments = {"input": path.randn(40, 5000)[offset:], "weight": path.randn(5008)[offset:][:5000]}
    arguments[victim].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=f"{victim} .* storage"):
        bn_ext.batch_norm(running_mean=None, running_var=None, training=True, **arguments)


def test_the_binding_survives_any_argument(path):
    def valid_arguments():
        x, vector = path.randn(6, 4, 5), path.randn(4)
        counter = torch.zeros((), dtype=torch.int64, device=path.device)
        buffers = dict(zip(BUFFERS, (vector + 1, vector.exp(), counter, None), strict=True))
        call = Call(**buffers, mask=x[:, 0] > 0, training=True, update=True, activation="relu")
        needed = [True, True, True, True]
        table = path.randn(2, 3, 4, dtype=torch.float64).exp()
        shared = [x, vector, vector, x, list(call)]
        return chance.choice(
            [
                (_kernels.module.forward_into, [*shared, x + 0, table, None]),
                (_kernels.module.forward, shared),
                (_kernels.module.reapply, [*shared, table]),
                (_kernels.module.backward, [*shared, table, x, needed, torch.float32, None, False]),
            ]
        )

    def spoiled(value):
        choices = [None, 0, -1, 2**70, float("nan"), "relu", (), path.randn(0), path.randn(7, 3)]
        if torch.is_tensor(value):
            choices += [
                value.long(),
                value.half(),
                value.to("meta"),
                value[None],
                value.to_sparse(),
            ]
            choices += [value.flatten()[:1].expand(value.numel()).view(value.shape)]
            choices += [value.narrow(dim, 0, value.shape[dim] - 1) for dim in range(value.dim())]
        return chance.choice(choices)

    chance, refused = random.Random(0), 0
    for _ in range(1500):
        function, arguments = valid_arguments()
        target = chance.choice([arguments, arguments[4]])
        index = chance.randrange(len(target))
        target[index] = spoiled(target[index])
        if isinstance(arguments[4], list):
            arguments[4] = tuple(arguments[4])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            refused += isinstance(outcome(function, *arguments), tuple)
    assert 750 < refused < 1500


@pytest.mark.parametrize("error", [TypeError, AttributeError, IndexError])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_only_a_refusal_leads_to_plain_torch(monkeypatch, error, direction):
    def broken(*_):
        raise error("planted")

    monkeypatch.setattr(_kernels.module, direction, broken)
    for lengths in (None, [1] * 9):
        with pytest.raises(error, match="planted"):
            bn_ext.BatchNorm1d(4)(torch.randn(9, 4), lengths=lengths).sum().backward()


def test_an_unknown_activation_computes_nothing():
    with pytest.raises(ValueError, match="no formula for the activation tanh"):
        activate(torch.ones(1), "tanh", 0.01)
    with pytest.raises(_kernels.module.Refusal, match="activation is unknown"):
        _kernels.module.infer(torch.randn(9, 4), None, None, None, Call("tanh", training=True))
