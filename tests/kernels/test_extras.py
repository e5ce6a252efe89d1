"""Masks, activations, residuals, ghost batches and the rest, against stock operators in float64."""

import copy
import math

import pytest
import torch
from torch import nn

import bn_ext
from bn_ext._spec.activations import ACTIVATIONS
from tests.support.layouts import LAYOUTS
from tests.support.parity import (
    DTYPES,
    assert_identical,
    assert_same_state,
    check_step,
    randomized,
    step_bits,
    twins,
)
from tests.support.targets import on_kernels

SHAPES = [(70, 37), (400, 3), (30, 5, 3), (4, 6, 150)]
FOLLOWING = [name for name, each in ACTIVATIONS.items() if each.module]


def positions(shape):
    return shape[:1] + shape[2:]


def random_mask(shape):
    mask = torch.rand(positions(shape)) < 0.7
    mask[1] = False
    return mask


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtypes", DTYPES)
def test_mask(target, dtypes, training):
    for shape in [*SHAPES, (3, 5, 4, 6)]:
        check_step(target, shape, dtypes, training=training, mask=random_mask(shape))


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "misaligned"])
def test_lengths(target, layout):
    for shape in SHAPES:
        lengths = torch.randint(math.prod(shape[2:]) + 1, shape[:1])
        lengths[:2] = torch.tensor([0, math.prod(shape[2:])])
        check_step(target, shape, layout=layout, lengths=lengths)


def test_padding_far_from_the_data_costs_no_accuracy(target):
    for shape in [(3000, 5), (4, 3, 3000)]:
        mask = torch.rand(positions(shape)) < 0.5
        mask.view(-1)[:700] = False
        check_step(target, torch.randn(shape) + 1e4, mask=mask, momentum=1.0)


@pytest.mark.parametrize("valid", [0, 1])
@pytest.mark.parametrize("shape", SHAPES)
def test_fewer_than_two_valid_positions(target, shape, valid):
    mask = torch.zeros(positions(shape), dtype=torch.bool)
    mask.view(-1)[3] = bool(valid)
    _, output = check_step(target, shape, mask=mask)
    assert output.isfinite().all()


@pytest.mark.parametrize("kind", [list, torch.IntTensor, torch.LongTensor])
def test_lengths_may_be_a_list_or_stay_on_the_cpu(path, kind):
    layer, input = bn_ext.BatchNorm1d(3, device=path.device), path.randn(2, 3, 5)
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]], device=path.device).bool()
    with on_kernels(2):
        assert_identical(layer(input, lengths=kind([5, 2])), layer(input, mask=mask))


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_a_gpu_clamps_lengths_that_are_out_of_range(any_target, layout):
    if any_target.is_cpu:
        with pytest.raises(ValueError, match="lengths must lie between 0 and 40"):
            check_step(any_target, (3, 5, 40), layout=layout, lengths=torch.tensor([41, 3, 9]))
    else:
        lengths = torch.tensor([2**63 - 1, -(2**63), 17])
        check_step(any_target, (3, 5, 40), layout=layout, lengths=lengths)


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("dtypes", ["float32", "float64", "bfloat16-mixed", "float16"])
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_activation_and_residual(target, activation, dtypes, residual):
    for index, shape in enumerate(SHAPES):
        options = {"activation": activation, "negative_slope": 0.2, "training": index != 1}
        check_step(target, shape, dtypes, residual=residual, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("activation", FOLLOWING)
def test_activations_over_their_whole_range(target, activation, dtype):
    extremes = torch.tensor([0, 6, 87, 89, 104, 710, 750, 1e10, 1e18, float("nan")])
    z = torch.cat([torch.linspace(-30, 30, 999), extremes, -extremes]).to(target.device, dtype)
    z = z[:, None].requires_grad_()
    zero = z.new_zeros(1)
    with on_kernels(2):
        output = bn_ext.batch_norm(z, zero, zero + 0.5, eps=0.5, activation=activation)
        (slope,) = torch.autograd.grad(output.sum(), z)
    expected = getattr(nn.functional, activation)(z.double())
    (expected_slope,) = torch.autograd.grad(expected.sum(), z)
    if activation == "relu6":
        # At NaN, stock's is 0 in whole vectors and 1 after them. Ours is always ReLU's.
        expected_slope = expected_slope.masked_fill(z.isnan(), 1)
    if activation in ("hardswish", "elu"):
        # Here stock's is NaN in whole vectors, as ours always is.
        expected_slope = expected_slope.masked_fill(z.isnan(), float("nan"))
    close = 1e-6 if dtype == torch.float32 else 1e-14
    torch.testing.assert_close(
        (output, slope),
        (expected.to(dtype), expected_slope),
        rtol=close,
        atol=close,
        equal_nan=True,
    )


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize(
    ("shape", "size"),
    [((96, 20), 32), ((100, 3), 30), ((10, 4, 70), 4), ((9, 5, 3), 2), ((8, 5), 64)],
)
def test_ghost_batches_are_stock_applied_to_each_chunk(target, shape, size, momentum):
    check_step(target, shape, ghost_batch_size=size, momentum=momentum)
    ours, stock = twins(nn.BatchNorm1d(shape[1], momentum=momentum), target)
    ours.ghost_batch_size = size
    input = target.randn(shape)
    for training in (True, True, False):
        chunks = input.chunk(math.ceil(len(input) / size))
        with on_kernels(1):
            output = ours.train(training)(input)
        torch.testing.assert_close(output, torch.cat(list(map(stock.train(training), chunks))))
        assert_same_state(ours, stock)


def test_a_last_ghost_batch_of_one_value(target):
    layer = bn_ext.BatchNorm1d(4, ghost_batch_size=2, device=target.device)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        layer(target.randn(5, 4))
    assert layer.num_batches_tracked == 0 and not layer.running_mean.any()
    check_step(target, (13, 4), "float64", ghost_batch_size=4, allow_single_element=True)


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("shape", [(9, 4), (5, 70, 37), (3, 200, 3), (2, 4, 5, 6)])
def test_channels_in_the_last_dimension(target, shape, layout):
    _, output = check_step(target, shape, layout=layout, channel_dim=-1)
    assert output.is_contiguous()


@pytest.mark.parametrize("shape", [(1, 40), (1, 4, 1)])
def test_a_single_element_uses_the_running_statistics(target, shape):
    layer, _ = check_step(target, shape, allow_single_element=True)
    assert layer.num_batches_tracked == 0
    layer, _ = check_step(target, (9, *shape[1:]), allow_single_element=True)
    assert layer.num_batches_tracked == 1


def test_a_frozen_layer_stays_frozen(target):
    layer, _ = check_step(target, (30, 4), frozen=True)
    before = copy.deepcopy(layer.state_dict())
    torch.optim.swa_utils.update_bn([target.randn(30, 4)], layer.train())
    assert_identical(layer.state_dict(), before)


@pytest.mark.parametrize("channel_dim", [1, -1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_extras_on_volumes(target, layout, channel_dim):
    options = {"channel_dim": channel_dim, "residual": True, "activation": "relu"}
    mask = torch.rand(3, 4, 4, 4) < 0.7
    check_step(target, (3, 4, 4, 4, 4), mask=mask, layout=layout, **options)


def test_everything_at_once(target):
    shape = (11, 60, 7)
    options = {"activation": "silu", "channel_dim": -1, "ghost_batch_size": 4, "momentum": None}
    layer, _ = check_step(target, shape, lengths=torch.randint(61, (11,)), residual=True, **options)
    assert list(layer.state_dict()) == list(nn.BatchNorm1d(7).state_dict())


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_backward_saves_nothing_of_the_input_size_but_its_operands(path, activation):
    layer = randomized(bn_ext.BatchNorm1d(8, activation=activation, device=path.device))
    input, residual = (path.randn(500, 8, requires_grad=True) for _ in range(2))
    output = layer(input, residual=residual)
    saved = [each for each in output.grad_fn.saved_tensors if each is not None]
    large = [each.data_ptr() for each in saved if each.numel() > 8]
    assert large == [input.data_ptr(), residual.data_ptr()][: 2 if activation else 1]


def test_changing_the_mask_before_backward_raises(path):
    mask = torch.ones(6, dtype=torch.bool, device=path.device)
    output = bn_ext.BatchNorm1d(3, device=path.device)(path.randn(6, 3), mask=mask)
    mask[0] = False
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


MASK_FORMS = {
    "int64": lambda mask, dim: (mask.long(), mask),
    "uint8": lambda mask, dim: (mask.to(torch.uint8), mask),
    "segment numbers": lambda mask, dim: (mask * mask.cumsum(1), mask),
    "one channel": lambda mask, dim: (mask.unsqueeze(dim).int(), mask),
    "one sample": lambda mask, dim: (mask[:1], mask[:1].expand_as(mask).contiguous()),
    "one position": lambda mask, dim: (
        mask[:, :1].unsqueeze(dim),
        mask[:, :1].expand_as(mask).contiguous(),
    ),
}


@pytest.mark.parametrize("channel_dim", [1, -1])
@pytest.mark.parametrize("form", MASK_FORMS)
def test_masks_as_users_have_them(target, form, channel_dim):
    layer = randomized(bn_ext.BatchNorm1d(40, channel_dim=channel_dim, device=target.device))
    job = target.randn(2, 9, 40, 40)
    given, meant = MASK_FORMS[form](target.randn(9, 40) > -0.5, channel_dim)
    with on_kernels(4):
        torch.testing.assert_close(
            step_bits(layer, *job, mask=given), step_bits(layer, *job, mask=meant)
        )


def test_such_masks_in_a_graph(fresh_compiler):
    layer, input, mask = bn_ext.BatchNorm1d(4), torch.randn(3, 4, 9), torch.randn(1, 1, 9) > -0.5
    expected = layer(input, mask=mask[0].repeat(3, 1))
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(input, mask=mask.long()), expected)


def test_an_additive_mask_of_integers_is_named():
    with pytest.raises(ValueError, match="additive"):
        bn_ext.BatchNorm1d(4)(torch.randn(3, 4), mask=torch.tensor([0, 0, -10000]))
