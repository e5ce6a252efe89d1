"""The layer as an object, and its running statistics in the life of a model."""

import copy
import inspect
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import bn_ext
from bn_ext._spec.call import OPTIONS
from tests.support.parity import (
    assert_identical,
    assert_same_gradients,
    assert_same_state,
    randomized,
    twins,
)
from tests.support.targets import on_kernels

NAMES = ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"]


@pytest.mark.parametrize("name", [*NAMES, "SyncBatchNorm"])
@pytest.mark.parametrize("arguments", [(), (1e-3, None, False), (1e-5, 0.2, True, False)])
def test_a_new_layer_looks_like_stock(name, arguments):
    ours, stock = (getattr(package, name)(7, *arguments) for package in (bn_ext, nn))
    assert repr(ours) == repr(stock)
    assert_identical(ours.state_dict(), stock.state_dict())
    assert ours.state_dict()._metadata == stock.state_dict()._metadata == {"": {"version": 2}}
    assert isinstance(ours, type(stock))


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (bn_ext.batch_norm, nn.functional.batch_norm),
        (bn_ext.BatchNorm1d, nn.BatchNorm1d),
        (bn_ext.SyncBatchNorm, nn.SyncBatchNorm),
    ],
)
def test_signatures_start_as_stock_does(ours, stock):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]

    assert positional(ours) == positional(stock)


def test_repr_shows_the_extras_in_use():
    text = repr(bn_ext.BatchNorm1d(3, bias=False, activation="relu", frozen=True))
    assert text.count("bias=False") == 1 and text.endswith("activation='relu', frozen=True)")


def test_weight_init():
    layer = bn_ext.BatchNorm1d(5000, weight_init="uniform")
    for _ in range(2):
        assert 0 <= layer.weight.min() < 0.01 and 0.99 < layer.weight.max() < 1
        assert not layer.bias.any()
        randomized(layer).reset_parameters()
    with pytest.raises(ValueError, match="weight_init"):
        bn_ext.BatchNorm1d(3, weight_init="normal")


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        {"track_running_stats": False},
        {"running_mean": None, "running_var": None},
        {"track_running_stats": False, "running_mean": None, "running_var": None},
        {"num_batches_tracked": None},
        {"num_batches_tracked": None, "momentum": None},
        {"weight": None},
        {"bias": None},
        {"momentum": 0.5, "eps": 0.1},
    ],
    ids=str,
)
def test_attributes_changed_later(path, change, training):
    ours, stock = twins(nn.BatchNorm1d(4).train(training), path)
    input, gradient = path.randn(2, 20, 4)
    for layer in (ours, stock):
        for name, value in change.items():
            setattr(layer, name, value)
    with on_kernels(2):
        output = ours(input)
        output.backward(gradient)
    # On CUDA, stock's own kernels fail for some of these changes.
    expected = stock.cpu()(input.cpu())
    expected.backward(gradient.cpu())
    torch.testing.assert_close(output.cpu(), expected)
    assert_same_state(ours.cpu(), stock)
    assert_same_gradients(ours, stock)


def test_two_forwards_then_one_backward(path):
    ours, stock = twins(nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(inplace=True)), path)
    first, second = path.randn(2, 20, 4)
    for model in (ours, stock):
        (model(first) * model(second)).sum().backward()
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize("victim", ["input", "weight"])
def test_changing_an_operand_before_backward_raises(path, victim):
    layer, input = bn_ext.BatchNorm1d(4, device=path.device), path.randn(20, 4)
    output = layer(input)
    with torch.no_grad():
        (input if victim == "input" else layer.weight).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_uses_the_statistics_of_its_own_forward(path, create_graph):
    ours, stock = twins(nn.BatchNorm1d(4).eval(), path)
    input = path.randn(20, 4, requires_grad=True)
    output = ours(input)
    ours.train()(input * 10 + 5)
    found = torch.autograd.grad(output.sum(), [input, ours.weight], create_graph=create_graph)
    torch.testing.assert_close(
        found, torch.autograd.grad(stock(input).sum(), [input, stock.weight])
    )


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"ghost_batch_size": 8}], ids=str)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_updates_once(path, reentrant, options):
    plain = nn.Sequential(bn_ext.BatchNorm1d(4, **options), nn.Tanh()).to(path.device)
    checkpointed = copy.deepcopy(plain)
    input = (path.randn(20, 4) + 5).requires_grad_()
    plain(input).square().sum().backward()
    with on_kernels(3):
        checkpoint(checkpointed, input, use_reentrant=reentrant).square().sum().backward()
    assert_identical(checkpointed.state_dict(), plain.state_dict())
    assert_identical(checkpointed[0].weight.grad, plain[0].weight.grad)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_without_gradients(path, mode):
    ours, stock = twins(nn.BatchNorm1d(4), path)
    with mode(), on_kernels(1):
        input = path.randn(20, 4)
        torch.testing.assert_close(ours(input), stock(input))
    assert_same_state(ours, stock)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    "options", [{}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_lazy_layers(path, rank, options):
    name = f"LazyBatchNorm{rank}d"
    ours, stock = (getattr(each, name)(device=path.device, **options) for each in (bn_ext, nn))
    assert repr(ours) == repr(stock)
    input = path.randn(6, 5, *[3] * rank)
    with on_kernels(1):
        torch.testing.assert_close(ours(input), stock(input))
    assert type(ours) is getattr(bn_ext, NAMES[rank - 1]) and ours.num_features == 5
    assert_same_state(ours, stock)


def test_a_lazy_layer_takes_the_extras_and_a_checkpoint():
    trained = randomized(bn_ext.BatchNorm1d(5, channel_dim=-1, activation="relu"))
    lazy = bn_ext.LazyBatchNorm1d(channel_dim=-1, activation="relu")
    lazy.load_state_dict(trained.state_dict())
    input = torch.randn(2, 7, 5)
    assert_identical(lazy(input, lengths=[7, 3]), trained(input, lengths=[7, 3]))
    assert lazy.num_features == 5


@pytest.mark.parametrize("name", ["weight", "bias", "running_var", "eps", "momentum"])
def test_a_class_property_overrides_what_the_layer_holds(path, name):
    """SimpleFSDP gathers a parameter so."""

    def doubled(layer):
        return 2 * {**vars(layer), **layer._parameters, **layer._buffers}[name]

    ours, stock = twins(nn.BatchNorm1d(4, eps=0.1).train(name != "running_var"), path)
    for layer in (ours, stock):
        layer.__class__ = type("Overridden", (type(layer),), {name: property(doubled)})
    input = path.randn(9, 4)
    with on_kernels(1):
        torch.testing.assert_close(ours(input), stock(input))
    assert_same_state(ours, stock)


@pytest.mark.parametrize("victim", ["input", "weight", "bias"])
def test_a_tensor_that_stops_requiring_gradients_before_backward(path, victim):
    found = []
    input, gradient = path.randn(2, 9, 4)
    for layer in twins(nn.BatchNorm1d(4), path):
        tensors = {"input": input.clone().requires_grad_(), **dict(layer.named_parameters())}
        output = layer(tensors["input"])
        tensors[victim].requires_grad_(False)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            output.backward(gradient, create_graph=True)
        found.append([each.grad for each in tensors.values()])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("victim", ["input", "mask", "residual"])
def test_an_inference_tensor_raises_before_anything_changes(path, victim):
    layer = bn_ext.BatchNorm1d(4, activation="relu", device=path.device)
    given = {"input": path.randn(9, 4), "mask": path.randn(9) > -9, "residual": path.randn(9, 4)}
    with torch.inference_mode():
        given[victim] = given[victim].clone()
    with pytest.raises(RuntimeError, match="Inference tensors cannot be saved for backward"):
        layer(**given)
    assert layer.num_batches_tracked == 0 and not layer.running_mean.any()
    with torch.no_grad(), on_kernels(1):
        layer(**given)


@pytest.mark.parametrize(
    "name", [*NAMES, "LazyBatchNorm2d", "SyncBatchNorm", "batch_norm", "convert"]
)
def test_signatures_show_every_option(name):
    parameters = inspect.signature(getattr(bn_ext, name)).parameters
    assert {option: parameters[option].default for option in OPTIONS} == OPTIONS
    assert all(
        each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in parameters.values()
    )


def test_an_empty_batch_keeps_channels_last(path):
    input = path.randn(0, 5, 2, 2).contiguous(memory_format=torch.channels_last)
    ours, stock = twins(nn.BatchNorm2d(5), path)
    assert ours(input).stride() == stock(input).stride() == input.stride()


def test_an_eps_of_zero_in_evaluation(path):
    layer, input = (
        randomized(bn_ext.BatchNorm1d(4, eps=0.0)).to(path.device).eval(),
        path.randn(9, 4),
    )
    tensors = layer.running_mean, layer.running_var, layer.weight, layer.bias
    expected = (input - tensors[0]) / tensors[1].sqrt() * tensors[2] + tensors[3]
    with on_kernels(2):
        torch.testing.assert_close(layer(input), expected)
        torch.testing.assert_close(bn_ext.BatchNormFunction.apply(input, *tensors, eps=0), expected)
