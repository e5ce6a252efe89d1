"""The plain layer against float64 and against stock, on every target."""

import copy
import itertools

import pytest
import torch
from torch import nn

import bn_ext
from bn_ext._kernels import allocation
from bn_ext._spec.call import Call
from tests.support.layouts import LAYOUTS
from tests.support.parity import (
    DTYPES,
    assert_same_gradients,
    assert_same_state,
    check_step,
    in_plain_torch,
    randomized,
    twins,
)
from tests.support.targets import on_kernels

SHAPES = [(20, 5), (67, 129), (700, 3), (300, 1), (3, 1100), (40, 6, 3), (5, 7, 131), (2, 1, 2500)]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtypes", DTYPES)
def test_dtypes(target, dtypes, training):
    for shape in SHAPES:
        check_step(target, shape, dtypes, training=training)


@pytest.mark.parametrize("dtypes", ["float32", "bfloat16-mixed", "float64"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(target, layout, dtypes):
    for shape in SHAPES:
        check_step(target, shape, dtypes, layout=layout)


@pytest.mark.parametrize("dtypes", ["float32", "bfloat16-mixed", "float64"])
@pytest.mark.parametrize("layout", ["transposed", "sliced", "stepped"])
def test_short_sides(target, layout, dtypes):
    for side in (2, 3, 4, 5, 9, 15):
        for shape in [(150, side), (9, 37, side), (3, side, 37), (40, 3, side)]:
            check_step(target, shape, dtypes, layout=layout)


@pytest.mark.parametrize("other", LAYOUTS)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_gradient_in_another_layout(target, layout, other):
    for shape in [(67, 35), (40, 6, 3), (3, 19, 70)]:
        check_step(target, shape, layout=layout, other_layout=other)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"affine": False},
        {"bias": False},
        {"track_running_stats": False},
        {"momentum": None},
        {"momentum": 1.0},
        {"momentum": 0.0},
        {"eps": 0.5},
    ],
    ids=str,
)
def test_constructor_arguments(target, options, training):
    for shape in [(33, 70), (900, 3), (3, 5, 150)]:
        check_step(target, shape, training=training, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(4, 6, 5, 7), (3, 20, 2, 3, 4), (5, 1, 4, 4), (6, 3, 1, 1)])
def test_images_and_volumes(target, shape, layout):
    _, output = check_step(target, shape, layout=layout)
    input = LAYOUTS[layout](torch.randn(shape))
    stock = (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm3d)(shape[1])(input)
    assert output.is_contiguous() == stock.is_contiguous()
    assert output.movedim(1, -1).is_contiguous() == stock.movedim(1, -1).is_contiguous()


@pytest.mark.parametrize("momentum", [0.1, None])
def test_several_steps_follow_stock(target, momentum):
    ours, stock = twins(nn.BatchNorm1d(70, momentum=momentum), target)
    for step, shape in enumerate([(30, 70), (4, 70, 9), (200, 70), (2, 70, 140), (9, 70)]):
        input, weights = target.randn(2, *shape) + step
        with on_kernels(2):
            output = ours.train(step != 3)(input)
            (output * weights).sum().backward()
        expected = stock.train(step != 3)(input)
        (expected * weights).sum().backward()
        torch.testing.assert_close(output, expected, rtol=1e-4, atol=1e-4)
        assert_same_state(ours, stock)
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, theirs.grad, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("shape", [(50, 9), (4, 3, 140)])
def test_the_batch_statistics_as_parameters_give_the_input_back(target, shape):
    input = target.randn(shape) * 3 + 5
    var, mean = torch.var_mean(input.transpose(0, 1).flatten(1), dim=1, correction=0)
    with on_kernels(1):
        output = bn_ext.batch_norm(input, None, None, (var + 1e-5).sqrt(), mean, training=True)
    torch.testing.assert_close(output, input)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(6, 3), (3, 2, 4)])
def test_gradcheck(target, shape, training):
    double = {"dtype": torch.float64, "requires_grad": True}
    operands = [target.randn(size, **double) for size in (shape, shape[1], shape[1])]
    mean, var = target.randn(2, shape[1], dtype=torch.float64).exp()

    def function(input, weight, bias):
        return bn_ext.BatchNormFunction.apply(input, mean, var, weight, bias, training, 0.0)

    with on_kernels():
        assert torch.autograd.gradcheck(function, operands)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("needed", range(1, 8))
def test_any_subset_of_gradients(target, needed, training):
    ours, stock = twins(nn.BatchNorm1d(5).train(training), target)
    input, gradient = target.randn(2, 300, 5)
    inputs = [input.clone(), input.clone()]
    for layer, own in zip((ours, stock), inputs, strict=True):
        for bit, tensor in enumerate((own, layer.weight, layer.bias)):
            tensor.requires_grad_(bool(needed >> bit & 1))
    with on_kernels(2):
        ours(inputs[0]).backward(gradient)
    stock(inputs[1]).backward(gradient)
    torch.testing.assert_close(inputs[0].grad, inputs[1].grad)
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize("shape", [(50, 9), (300, 3), (20, 4, 3), (3, 4, 140)])
def test_broadcast_operands(target, shape):
    ours, stock = twins(nn.Sequential(nn.BatchNorm1d(shape[1])), target)
    for dim in range(len(shape)):
        narrow = target.randn(*shape[:dim], 1, *shape[dim + 1 :])
        for input, gradient in [
            (target.randn(shape), narrow.expand(shape)),
            (target.randn(shape), target.randn(()).expand(shape)),
            *([(narrow.expand(shape), target.randn(shape))] if len(shape) == 3 or dim else []),
        ]:
            with on_kernels(2):
                found = torch.autograd.grad(ours(input.requires_grad_()), input, gradient)
            dense = input.detach().contiguous().requires_grad_()
            expected = torch.autograd.grad(stock(dense), dense, gradient.contiguous())
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_strided_parameters_and_buffers(target):
    table = target.randn(40, 4).exp()
    dense = [column.clone() for column in table.unbind(1)]
    input = target.randn(30, 40)
    with on_kernels(1):
        output = bn_ext.batch_norm(input, *table.unbind(1), training=True)
    torch.testing.assert_close(output, nn.functional.batch_norm(input, *dense, training=True))
    torch.testing.assert_close(table, torch.stack(dense, 1))


@pytest.mark.parametrize("shape", [(0, 4), (0, 4, 3), (3, 4, 0)])
def test_an_empty_batch_counts_and_changes_nothing_else(target, shape):
    layer = randomized(bn_ext.BatchNorm1d(4, device=target.device))
    mean, var = layer.running_mean.clone(), layer.running_var.clone()
    input = target.randn(shape, requires_grad=True)
    with on_kernels(2):
        layer(input).sum().backward()
    assert layer.running_mean.equal(mean) and layer.running_var.equal(var)
    assert layer.num_batches_tracked == 1 and input.grad.shape == shape
    assert not layer.weight.grad.any() and not layer.bias.grad.any()


@pytest.mark.parametrize("route", [lambda layer: layer, in_plain_torch], ids=["kernels", "plain"])
@pytest.mark.parametrize(
    "shape",
    [(8, 1, 5, 5), (8, 3, 1, 1), (1, 3, 4, 1), (4, 3, 1), (4, 1), (2, 1, 3, 1, 3), (2, 3, 4, 5)],
)
def test_every_stride_of_the_output_is_stocks(shape, route):
    stock = getattr(nn, f"BatchNorm{max(len(shape) - 2, 1)}d")(shape[1])
    ours = bn_ext.convert(copy.deepcopy(stock))
    for order in itertools.permutations(range(len(shape))):
        back = [order.index(dim) for dim in range(len(shape))]
        sizes = [shape[dim] for dim in order]
        for input in (torch.randn(sizes), torch.randn(*sizes, 2)[..., 0]):
            input = input.permute(back)
            expected = stock(input).stride()
            assert route(ours)(input).stride() == expected, input.stride()
            assert allocation.new_output(input, Call()).stride() == expected, input.stride()
