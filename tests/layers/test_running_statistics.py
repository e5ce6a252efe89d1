"""The running statistics under half precision, skipped batches and threads."""

import concurrent.futures
import copy
import pickle

import pytest
import torch
from torch import nn

import bn_ext
from tests.support.parity import assert_identical, in_plain_torch, randomized
from tests.support.targets import on_kernels

HALVES = [torch.float16, torch.bfloat16]


def assigned(dtype):
    layer = bn_ext.BatchNorm1d(4)
    layer.load_state_dict(nn.BatchNorm1d(4, dtype=dtype).state_dict(), assign=True)
    return layer


WAYS_TO_HALF = {
    "to": lambda dtype: bn_ext.BatchNorm1d(4).to(dtype),
    "the parent's to": lambda dtype: nn.Sequential(bn_ext.BatchNorm1d(4)).double().to(dtype)[0],
    "type": lambda dtype: bn_ext.BatchNorm1d(4).type(dtype),
    "constructor": lambda dtype: bn_ext.BatchNorm1d(4, dtype=dtype),
    "no parameters": lambda dtype: bn_ext.BatchNorm1d(4, affine=False, dtype=dtype),
    "convert": lambda dtype: bn_ext.convert(nn.BatchNorm1d(4).to(dtype)),
    "sync": lambda dtype: bn_ext.SyncBatchNorm(4, dtype=dtype),
    "lazy": lambda dtype: bn_ext.LazyBatchNorm1d(dtype=dtype),
    "lazy, to": lambda dtype: bn_ext.LazyBatchNorm1d().to(dtype),
    "lazy, convert": lambda dtype: bn_ext.convert(nn.LazyBatchNorm1d(dtype=dtype)),
    "assigned": assigned,
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("way", WAYS_TO_HALF)
def test_a_half_layer_keeps_its_statistics_in_float32(path, way, dtype):
    layer = WAYS_TO_HALF[way](dtype).to(path.device)
    exact = nn.BatchNorm1d(4, device=path.device, dtype=torch.float64)
    for input in (path.randn(3, 50, 4) * 1000 + 2000).to(dtype):
        with on_kernels(2):
            layer(input.requires_grad_()).sum().backward()
        exact(input.double())
    assert layer.weight is None or layer.weight.grad.dtype == dtype
    for name in ("running_mean", "running_var"):
        torch.testing.assert_close(getattr(layer, name), getattr(exact, name).float())


def test_small_updates_are_not_rounded_away():
    layer = bn_ext.BatchNorm1d(4, momentum=0.01).bfloat16()
    input = (torch.tensor([[4.0], [6.0]]).repeat(8, 4)).bfloat16()
    for _ in range(1000):
        layer(input)
    torch.testing.assert_close(layer.running_mean, torch.full([4], 5.0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_half_layer_meets_stock(dtype):
    source = randomized(bn_ext.BatchNorm1d(4))
    ours, stock = copy.deepcopy(source).to(dtype), nn.BatchNorm1d(4, dtype=dtype)
    assert_identical(dict(ours.named_buffers()), dict(source.named_buffers()))
    assert_identical(pickle.loads(pickle.dumps(ours)).state_dict(), ours.state_dict())
    stock.load_state_dict(ours.state_dict())
    with pytest.raises(ValueError, match=r"float32.*bn_ext\.revert"):
        nn.SyncBatchNorm.convert_sync_batchnorm(ours)
    reverted = bn_ext.revert(copy.deepcopy(ours))
    for each in (reverted, nn.SyncBatchNorm.convert_sync_batchnorm(reverted)):
        assert_identical(each.state_dict(), stock.state_dict())
    ours.load_state_dict(stock.state_dict())
    assert_identical(ours.running_var, stock.running_var.float())


def test_revert_refuses_a_variance_that_float16_cannot_hold():
    model = nn.ModuleDict({"wide": bn_ext.BatchNorm1d(4).half()})
    model.wide.running_var.fill_(1e6)
    with pytest.raises(ValueError, match=r"'wide'.*running_var.*overflows"):
        bn_ext.revert(model)
    assert type(model.wide) is bn_ext.BatchNorm1d and model.wide.running_var[0] == 1e6


EXPORTS = {
    "export": lambda layer, x: torch.export.export(layer, (x,)).module(),
    "compile": lambda layer, _: torch.compile(layer, backend="aot_eager", fullgraph=True),
    "plain torch": lambda layer, _: in_plain_torch(layer),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", EXPORTS)
def test_a_half_layer_exports_without_overflow(fresh_compiler, name, training):
    layer = randomized(bn_ext.BatchNorm1d(4)).half().train(training)
    layer.running_var.fill_(1e6)
    input = (torch.randn(9, 4) * 1000).half()
    with torch.no_grad():
        output = EXPORTS[name](copy.deepcopy(layer), input)(input)
        torch.testing.assert_close(output, layer(input), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("route", [lambda layer: layer, in_plain_torch], ids=["kernels", "plain"])
@pytest.mark.parametrize("skipped", [1, 3])
@pytest.mark.parametrize("fault", ["infinity", "empty", "padding"])
def test_an_average_leaves_out_the_initial_values(path, fault, skipped, route):
    layer = bn_ext.BatchNorm1d(2, momentum=None, device=path.device)
    batch = torch.tensor([[8.0, 8], [10, 10], [12, 12]], device=path.device)
    for index in range(10):
        input, mask = batch.clone(), None
        if index < skipped:
            input[0, 0] = float("inf")
            input = input[:0] if fault == "empty" else input
            mask = batch[:, 0] < 0 if fault == "padding" else None
        route(layer)(input, mask=mask)
        layer.load_state_dict(copy.deepcopy(layer.state_dict()))
    torch.testing.assert_close(layer.running_mean, torch.full_like(batch[0], 10))
    torch.testing.assert_close(layer.running_var, torch.full_like(batch[0], 4))
    assert layer.num_batches_tracked == 10


@pytest.mark.parametrize("route", [lambda layer: layer, in_plain_torch], ids=["kernels", "plain"])
def test_a_first_batch_that_equals_the_initial_values_counts(path, route):
    layer = bn_ext.BatchNorm1d(1, momentum=None, device=path.device)
    standard = torch.tensor([[-1.0], [0], [1]], device=path.device)
    for input in (-standard, standard + 10):
        route(layer)(input)
    assert layer.running_mean == 5


def test_threads_on_one_layer_lose_no_update(cpu):
    layer, input = bn_ext.BatchNorm1d(2048, momentum=1e-3), torch.randn(16, 2048) + 5
    twin = copy.deepcopy(layer)
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: layer(input).shape, range(3000)))
    for _ in range(3000):
        twin(input)
    assert layer.num_batches_tracked == 3000
    assert_identical(layer.state_dict(), twin.state_dict())


def test_a_function_that_only_shares_a_tools_name_changes_nothing():
    def convert_sync_batchnorm(layer):
        return layer.eps, layer.num_features

    layer = bn_ext.BatchNorm2d(2, activation="relu").half()
    assert convert_sync_batchnorm(layer) == (1e-5, 2) and layer.running_var.dtype == torch.float32


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("dtype", HALVES)
def test_averaging_a_half_model(dtype, use_buffers):
    model = bn_ext.convert(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(dtype))
    averaged, means = torch.optim.swa_utils.AveragedModel(model, use_buffers=use_buffers), []
    for input in torch.randn(3, 9, 4, dtype=dtype):
        model(input)
        averaged.update_parameters(model)
        means.append(model[1].running_mean.clone())
    expected = torch.stack(means).mean(0) if use_buffers else means[-1]
    torch.testing.assert_close(averaged.module[1].running_mean, expected)
    assert averaged.eval()(input).dtype == dtype
