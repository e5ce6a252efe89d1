"""Dropout inside the kernels: its mask, how random that is, and the results under it."""

import itertools
import math
import random

import pytest
import torch

import bn_ext
from bn_ext import _kernels
from bn_ext._spec.activations import ACTIVATIONS
from bn_ext._spec.call import Call, as_field
from tests.support import oracle
from tests.support.layouts import LAYOUTS
from tests.support.parity import DTYPES, assert_identical, randomized
from tests.support.philox import DRAWS, draws, dropout_factors, philox
from tests.support.random_calls import random_calls

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def new_key(device="cpu"):
    return torch.randint(-(2**63), 2**63 - 1, (2,)).to(device)


def forward(input, call, weight=None, bias=None, residual=None):
    return _kernels.module.forward(input, weight, bias, residual, call)


def backward(input, call, statistics, gradient, needed, sums=None):
    """Of a call without weight, bias or residual."""
    return _kernels.module.backward(
        input, None, None, None, call, statistics, gradient, needed, input.dtype, sums, False
    )


def factors_used(input, key, probability, **fields):
    """What forward and backward multiplied by. Before dropout, every output is 1."""
    call = Call(training=True, dropout=probability, dropout_key=key, **fields)
    bias = input.new_ones(input.shape[call.channel_dim])
    output, statistics = forward(input, call, torch.zeros_like(bias), bias)
    needed = (False, False, False, True)
    return output, backward(input, call, statistics, torch.ones_like(input), needed)[3]


def assert_follows_philox(input, key, probability, **fields):
    expected = dropout_factors(key, input.shape, probability).to(input.dtype)
    for found in factors_used(input, key, probability, **fields):
        assert found.cpu().equal(expected), (input.shape, input.stride(), fields)


def kept_by_kernels(target, key, probability, shape=(512, 256)):
    call = Call(training=True, dropout=probability, dropout_key=key.to(target.device))
    bias = torch.ones(shape[1], device=target.device)
    return forward(target.randn(shape), call, torch.zeros_like(bias), bias)[0].cpu() != 0


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_the_reference_gives_the_known_answers_of_random123(counter, key, expected):
    assert list(map(int, philox(counter, key))) == expected


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_mask_follows_philox_in_every_layout(any_target, dtype):
    shapes = [(3, 1), (301, 3), (37, 64), (5, 1101), (70, 5, 3), (3, 37, 45), (2, 1, 333)]
    for shape, layout, channel_dim in itertools.product(shapes, LAYOUTS.values(), (1, -1)):
        input = layout(any_target.randn(shape, dtype=dtype))
        assert_follows_philox(input, new_key(input.device), 0.3, channel_dim=channel_dim)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_the_mask_follows_philox_in_images(any_target, memory_format):
    input = any_target.randn(3, 40, 9, 7).contiguous(memory_format=memory_format)
    assert_follows_philox(input, new_key(input.device), 0.5)


@pytest.mark.parametrize(
    "shape", [(9000, 37), (70, 5000), (700, 100, 3), (8, 70, 700), (2, 3, 70_001), (2, 1100, 300)]
)
def test_the_mask_follows_philox_across_tiles_and_threads(cpu, set_threads, shape):
    key = new_key()
    expected = dropout_factors(key, shape, 0.2).float()
    for threads, name in itertools.product((1, 3), ("contiguous", "transposed", "sliced")):
        set_threads(threads)
        input = LAYOUTS[name](torch.randn(shape))
        for channel_dim in (1, -1):
            for found in factors_used(input, key, 0.2, channel_dim=channel_dim):
                assert found.equal(expected), (threads, name, channel_dim)


def test_a_draw_that_equals_the_threshold_is_kept(any_target):
    key, shape = new_key(), (4, 16)
    for place, draw in enumerate(draws(key, 16).tolist()):
        assert kept_by_kernels(any_target, key, draw / DRAWS, shape)[0, place]
        assert not kept_by_kernels(any_target, key, (draw + 1) / DRAWS, shape)[0, place]


@pytest.mark.parametrize("probability", [0, 1e-9, 1 / DRAWS, 1 - 1 / DRAWS, 1 - 1e-9, 1])
def test_extreme_probabilities(any_target, probability):
    input = any_target.randn(1024, 256)
    assert_follows_philox(input, new_key(input.device), probability)


def test_a_probability_that_rounds_to_zero_changes_no_bit(cpu):
    input, gradient = torch.randn(2, 300, 50)
    found = []
    for probability in (0, 1e-9):
        call = Call(activation="relu", training=True, dropout=probability, dropout_key=new_key())
        output, statistics = forward(input, call)
        needed = (True, True, True, False)
        found.append([output, statistics, *backward(input, call, statistics, gradient, needed)[:3]])
    assert_identical(*found)


def test_a_dropped_nan_stays_nan_as_in_stock(any_target):
    input = any_target.randn(40, 8)
    call = Call(training=True, dropout=1.0, dropout_key=new_key(input.device))
    output, _ = forward(input, call, residual=torch.full_like(input, math.nan))
    assert output.isnan().all()


@pytest.mark.parametrize("probability", [0.05, 0.5, 0.9])
def test_the_rate_holds_overall_and_in_each_row_and_channel(path, probability):
    kept = kept_by_kernels(path, new_key(), probability).double()
    noise = (kept - (1 - probability)) / math.sqrt(probability * (1 - probability))
    assert noise.sum().abs() < 4.5 * math.sqrt(noise.numel())
    for dim in (0, 1):
        # Chi-squared, which is also too small if the rates are more even than chance.
        scores = noise.sum(dim) / math.sqrt(noise.shape[dim])
        assert abs(scores.square().sum() - len(scores)) < 4.5 * math.sqrt(2 * len(scores))


def assert_uncorrelated(first, second):
    """Of two masks that keep half."""
    agreement = 2 * (first == second).sum() - first.numel()
    assert agreement.abs() < 4.5 * math.sqrt(first.numel())


def test_neighbours_rows_and_channels_are_independent(path):
    kept = kept_by_kernels(path, new_key(), 0.5)
    for distance, dim in itertools.product([*range(1, 18), 32, 64], (0, 1)):
        assert_uncorrelated(kept, kept.roll(distance, dim))
    for vectors in (kept, kept.T):
        signs = 2.0 * vectors - 1
        assert (signs @ signs.T).triu(1).abs().max() < 6 * math.sqrt(signs.shape[1])


def test_keys_that_differ_in_one_bit_are_independent(path):
    key, shape = new_key(), (64, 256)
    kept = kept_by_kernels(path, key, 0.5, shape)
    for word, bit in itertools.product((0, 1), (0, 1, 31, 32, 62)):
        other = key.clone()
        other[word] ^= 1 << bit
        assert_uncorrelated(kept, kept_by_kernels(path, other, 0.5, shape))


def check_dropout(
    target,
    shape,
    probability,
    *,
    dtypes="float32",
    training=True,
    layout="contiguous",
    other_layout=None,
    mask=None,
    lengths=None,
    residual=False,
    **options,
):
    """Forward, `reapply` and backward, against the oracle times the reference's mask."""
    dtype, parameter_dtype = DTYPES[dtypes]
    channel_dim = options.get("channel_dim", 1)
    layer = bn_ext.BatchNorm1d(shape[channel_dim], dtype=parameter_dtype, **options)
    expected = oracle.Oracle(randomized(layer).train(training))
    values, added, gradient = torch.randn(3, *shape).to(dtype)
    key, valid = new_key(), mask
    if lengths is not None:
        positions = values.movedim(channel_dim, -1).shape[1:-1]
        valid = torch.arange(*positions) < lengths[:, None] if positions else lengths > 0

    exact = [values.double().clone(), expected.layer.weight, expected.layer.bias]
    exact.append(added.double().clone() if residual else None)
    needed = [each is not None for each in exact]
    leaves = [each.requires_grad_() for each in exact if each is not None]
    exact_output = expected(exact[0], valid, exact[3]) * dropout_factors(key, shape, probability)
    # Which side of a kink a value falls on is a matter of rounding.
    gradient = gradient.masked_fill(expected.near_kink, 0)
    exact_gradients = torch.autograd.grad(exact_output, leaves, gradient.double())

    def placed(tensor, name=other_layout or layout):
        return None if tensor is None else LAYOUTS[name](tensor.to(target.device))

    training = training and not layer.frozen
    call = Call(
        **{name: as_field(name, value) for name, value in options.items() if name in Call._fields},
        **dict(layer.to(target.device).named_buffers()),
        training=training,
        update=training,
        mask=placed(mask),
        lengths=placed(lengths, "contiguous"),
        dropout=probability,
        dropout_key=key.to(target.device),
    )
    operands = placed(values, layout), layer.weight, layer.bias, placed(added) if residual else None
    output, statistics = _kernels.module.forward(*operands, call)
    oracle.assert_output(output, exact_output)
    oracle.assert_buffers(layer, expected.layer)
    assert_identical(_kernels.module.reapply(*operands, call, statistics), output)
    gradients = _kernels.module.backward(
        *operands, call, statistics, placed(gradient), needed, parameter_dtype, None, False
    )
    for index, pair in enumerate(
        zip(itertools.compress(gradients, needed), exact_gradients, strict=True)
    ):
        oracle.assert_gradient(*pair, f"gradient {index}")


@pytest.mark.parametrize("dtypes", ["float32", "bfloat16-mixed"])
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_each_activation(any_target, activation, dtypes):
    for shape, residual in itertools.product([(131, 70), (5, 7, 101)], (False, True)):
        check_dropout(
            any_target, shape, 0.3, dtypes=dtypes, activation=activation, residual=residual
        )


@pytest.mark.parametrize("with_extras", [False, True])
def test_random_calls(any_target, with_extras):
    chance = random.Random(0)
    count, most_elements = (120, 150_000) if any_target.is_cpu else (30, 20_000)
    for shape, call in random_calls(25, count, most_elements, with_extras):
        del call["momentum"]
        check_dropout(any_target, shape, chance.choice([0.1, 0.3, 0.5]), **call)


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_backward_in_phases(any_target, activation):
    input, gradient = any_target.randn(2, 131, 70)
    key = new_key(input.device)
    call = Call(activation=activation, training=True, dropout=0.3, dropout_key=key)
    _, statistics = forward(input, call)
    only_input = (True, False, False, False)
    expected = backward(input, call, statistics, gradient, only_input)[0]

    sums = input.new_empty((1, 2, 70), dtype=torch.float64)
    backward(input, call, statistics, gradient, (False,) * 4, sums)
    in_phases = backward(input, call, statistics, gradient, only_input, sums)[0]
    torch.testing.assert_close(in_phases, expected)


@pytest.mark.parametrize("shape", [(0, 4), (3, 4, 0)])
def test_empty_input(any_target, shape):
    input = any_target.randn(shape)
    assert_follows_philox(input, new_key(input.device), 0.5)


@pytest.mark.parametrize("shape", [(100_000, 96), (40, 25, 10_001)])
def test_an_output_too_large_for_the_cache(cpu, shape):
    """Columns are then streamed. Planes must not be, since these start anywhere in a line."""
    key, bias = new_key(), torch.ones(shape[1])
    call = Call(training=True, dropout=0.5, dropout_key=key)
    output, _ = forward(torch.zeros(shape), call, bias=bias)
    assert output.equal(dropout_factors(key, shape, 0.5).float())
