"""Inputs on which float32 batch norm usually goes wrong."""

import pytest
import torch

import bn_ext
from tests.support.layouts import LAYOUTS
from tests.support.parity import assert_identical, check_step, in_plain_torch, randomized, step_bits
from tests.support.targets import on_kernels


def with_outlier(values):
    values[0] = 1e4
    return values


def drifting(values):
    return values + torch.linspace(0, 1000, len(values))[:, None]


HARD_INPUTS = {
    "relu": ((100_000, 32), torch.relu),
    "relu-long": ((1_000_000, 8), torch.relu),
    "offset": ((100_000, 32), lambda values: values + 1e4),
    "offset-short": ((4096, 16), lambda values: values + 1e4),
    "outlier-first": ((20_000, 16), with_outlier),
    "outlier-first-offset": ((20_000, 16), lambda values: with_outlier(values) - 1e4),
    "sorted": ((20_000, 16), lambda values: values.sort(dim=0).values + 100),
    "drifting": ((20_000, 16), drifting),
    "huge": ((20_000, 16), lambda values: values * 1e17),
    "huge-offset": ((20_000, 16), lambda values: values * 1e17 + 1e21),
    "tiny": ((20_000, 16), lambda values: values * 1e-20),
}
ARRANGEMENTS = {
    "rows": lambda values: (values, "contiguous"),
    "column-major": lambda values: (values, "transposed"),
    "short-runs": lambda values: (values.unflatten(0, (-1, 4)).mT, "contiguous"),
    "planes": lambda values: (values.unflatten(0, (8, -1)).mT, "contiguous"),
    "transposed": lambda values: (values.unflatten(0, (8, -1)).mT, "transposed"),
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("name", HARD_INPUTS)
def test_hard_input(target, name, arrangement):
    (rows, channels), shape_values = HARD_INPUTS[name]
    if target.simulated:
        rows, channels = min(rows, 20_000), 4
    elif not target.is_cpu or arrangement != "rows":
        channels //= 4
    values, layout = ARRANGEMENTS[arrangement](shape_values(torch.randn(rows, channels)))
    # With a momentum of 1 the buffers show the batch's own statistics.
    check_step(target, values, layout=layout, momentum=1.0)


@pytest.mark.parametrize("shape", [(300_000, 1), (600, 2, 200), (3000, 1, 30), (2, 1, 200_000)])
def test_long_sums_of_huge_squares_do_not_overflow(target, shape):
    check_step(target, torch.randn(shape) * 1e17, momentum=1.0)


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize(
    ("shape", "value"), [((256, 4), 100.1), ((16, 4, 100), 1e7 + 1), ((5000, 3), -3e30)]
)
def test_a_constant_channel_gives_exactly_the_bias(target, shape, value, layout):
    layer = randomized(bn_ext.BatchNorm1d(shape[1], momentum=1.0, device=target.device))
    input = LAYOUTS[layout](torch.full(shape, value, device=target.device))
    with on_kernels(1):
        output = layer(input)
    assert (output.movedim(1, -1) == layer.bias).all()
    assert (layer.running_mean == input.flatten()[0]).all() and not layer.running_var.any()


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("shape", [(2, 5), (1, 5, 2)])
def test_the_gradient_of_a_pair_of_values(target, shape, activation):
    # Far apart, they leave a gradient of a millionth of the incoming one.
    pairs = torch.randn(2, 5) + torch.tensor([[-3.0], [3.0]])
    check_step(target, pairs if len(shape) == 2 else pairs.T[None], activation=activation)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_round_once_to_nearest_even(target, dtype):
    every_value = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).to(target.device)
    input = every_value.view(-1, 1).expand(-1, 4).contiguous()
    weight = torch.tensor([1.0, 1.5, 1 + 2**-8, 1 + 2**-11], device=target.device)
    # The variance and eps add up to exactly 1.
    with on_kernels(1):
        output = bn_ext.batch_norm(input, weight * 0, weight * 0 + 0.5, weight, eps=0.5)
    assert_identical(output, (input.float() * weight).to(dtype))


@pytest.mark.parametrize("bits", [0x7FFFFFFF, -1, 0x7F800001])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_never_turns_nan_into_a_number(target, dtype, bits):
    weight = torch.full([53], bits, dtype=torch.int32, device=target.device).view(torch.float32)
    with on_kernels(1):
        output = bn_ext.batch_norm(
            target.randn(9, 53, dtype=dtype), None, None, weight, training=True
        )
    assert output.isnan().all()


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("shape", [(40, 19), (600, 3), (30, 5, 3), (3, 5, 150)])
def test_a_value_that_is_not_finite_spoils_only_its_own_output(target, shape, bad):
    layer = randomized(bn_ext.BatchNorm1d(shape[1], device=target.device))
    input, gradient = target.randn(2, *shape)
    clean = step_bits(layer, input, gradient)
    input[-1, 1] = bad
    with on_kernels(2):
        output, grad_input, _, _, mean, var, counter = step_bits(layer, input, gradient)
    others = [channel for channel in range(shape[1]) if channel != 1]
    assert output[:, 1].isnan().all()
    assert_identical(output[:, others], clean[0][:, others])
    assert_identical(grad_input[:, others], clean[1][:, others])
    assert_identical([mean[others], var[others]], [clean[4][others], clean[5][others]])
    assert (mean[1], var[1], counter) == (layer.running_mean[1], layer.running_var[1], 1)


def test_half_buffers_that_a_caller_hands_in_overflow_as_stocks_do(target):
    input = (target.randn(64, 2) * torch.tensor([1, 1e4], device=target.device)).half()
    ours, stock = (input.new_tensor([[0, 0], [1, 1]]) for _ in range(2))
    for _ in range(2):
        with on_kernels(1):
            assert bn_ext.batch_norm(input, *ours, training=True).isfinite().all()
        torch.nn.functional.batch_norm(input, *stock, training=True)
    assert ours[1, 1].isinf()
    torch.testing.assert_close(ours, stock, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("masked", [False, True])
def test_the_gradient_of_a_pair_in_plain_torch(path, masked):
    pairs = torch.randn(2, 5) + torch.tensor([[-3.0], [3.0]])
    input = torch.cat([pairs, torch.randn(4, 5)]) if masked else pairs
    mask = torch.arange(6) < 2 if masked else None
    check_step(path, input, mask=mask, run=in_plain_torch, kernels=False)
