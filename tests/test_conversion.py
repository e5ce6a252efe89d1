import copy

import pytest
import torch
from torch import nn

import bn_ext

from .backends import on_kernels
from .parity import assert_identical, assert_same_gradients, randomized, twins


def kinds(model):
    return [type(module) for module in model.modules()]


@pytest.mark.parametrize("name", [each for each in bn_ext.__all__ if hasattr(nn, each)])
def test_each_stock_layer_converts_and_reverts(name):
    layer = getattr(nn, name)(*[] if "Lazy" in name else [3])
    attributes = set(vars(layer))
    assert bn_ext.convert(layer) is layer and type(layer) is getattr(bn_ext, name)
    assert bn_ext.revert(layer) is layer and type(layer) is getattr(nn, name)
    assert set(vars(layer)) == attributes


def test_an_optimizer_hooks_sharing_and_modes_survive(path):
    shared = nn.BatchNorm1d(4)
    stock = nn.Sequential(shared, nn.Linear(4, 4), shared, nn.BatchNorm1d(4).eval())
    stock = randomized(stock).to(path.device)
    ours, seen = copy.deepcopy(stock), []
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (ours, stock)]
    ours[0].register_forward_hook(lambda layer, *_: seen.append(type(layer)))
    bn_ext.convert(bn_ext.convert(ours))
    assert ours[0] is ours[2] and ours[0].training and not ours[3].training
    input = path.randn(9, 4)
    with on_kernels(6):
        for model, optimizer in zip((ours, stock), optimizers, strict=True):
            model(input).sin().sum().backward()
            optimizer.step()
    assert seen == [bn_ext.BatchNorm1d] * 2
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def test_a_converted_lazy_layer_becomes_ours(path):
    layer = bn_ext.convert(nn.LazyBatchNorm1d(device=path.device))
    with on_kernels(1):
        layer(path.randn(9, 4))
    assert type(layer) is bn_ext.BatchNorm1d


def test_subclasses_are_left_alone():
    class Theirs(nn.BatchNorm1d):
        pass

    class OnOurs(bn_ext.BatchNorm1d):
        pass

    model = nn.Sequential(Theirs(3), nn.ReLU(), OnOurs(3), nn.ReLU())
    before = kinds(model)
    assert kinds(bn_ext.convert(model, fuse_activation=True, sync=True)) == before
    assert kinds(bn_ext.revert(model)) == before


@pytest.mark.parametrize(
    "activation", [nn.ReLU(True), nn.ReLU6(), nn.LeakyReLU(0.3), nn.SiLU(), nn.GELU()], ids=str
)
def test_fuse_activation(path, activation):
    ours, stock = twins(nn.Sequential(nn.BatchNorm1d(4), activation, nn.Linear(4, 2)), path)
    for _ in range(2):
        bn_ext.convert(ours, fuse_activation=True)
    assert ours[0].activation and isinstance(ours[1], nn.Identity)
    input = path.randn(9, 4)
    for model in (ours, stock):
        model(input).sin().sum().backward()
    assert_same_gradients(ours, stock)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    assert repr(bn_ext.revert(ours)) == repr(stock)


def test_activations_that_must_not_be_folded():
    class Branching(nn.Sequential):
        def forward(self, x):
            return self[0](x) + self[1](x)

    shared, watched, hooked = nn.BatchNorm1d(4), nn.BatchNorm1d(4), nn.ReLU()
    watched.register_forward_hook(lambda _, __, output: output - 1)
    hooked.register_forward_hook(lambda _, __, output: output - 1)
    model = nn.Sequential(
        *(shared, nn.ReLU(), shared, nn.Tanh()),
        *(watched, nn.ReLU()),
        *(nn.BatchNorm1d(4), hooked),
        *(nn.BatchNorm1d(4), nn.GELU(approximate="tanh")),
        Branching(nn.BatchNorm1d(4), nn.ReLU()),
    )
    assert kinds(bn_ext.convert(copy.deepcopy(model), fuse_activation=True)) == kinds(
        bn_ext.convert(model)
    )


@pytest.mark.parametrize(
    "option",
    [
        {"activation": "relu"},
        {"channel_dim": -1},
        {"ghost_batch_size": 4},
        {"allow_single_element": True},
        {"frozen": True},
    ],
    ids=str,
)
def test_revert_refuses_by_name_and_changes_nothing(option):
    model = nn.ModuleDict({"fine": bn_ext.BatchNorm1d(3), "odd": bn_ext.BatchNorm1d(3, **option)})
    before = kinds(model)
    with pytest.raises(ValueError, match=f"'odd'.*{next(iter(option))}"):
        bn_ext.revert(model)
    assert kinds(model) == before


def test_sync_keeps_the_state_and_the_extras():
    model = randomized(nn.Sequential(nn.BatchNorm2d(3), bn_ext.BatchNorm2d(3, activation="silu")))
    synchronized = bn_ext.convert(copy.deepcopy(model), sync=True, process_group="group")
    assert [(type(each), each.process_group) for each in synchronized] == [
        (bn_ext.SyncBatchNorm, "group")
    ] * 2
    assert synchronized[1].activation == "silu"
    assert_identical(synchronized.state_dict(), model.state_dict())


def test_stocks_sync_converter_may_not_drop_an_extra():
    model = bn_ext.convert(randomized(nn.Sequential(nn.BatchNorm1d(3), nn.ReLU())))
    synchronized = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    assert type(synchronized[0]) is nn.SyncBatchNorm
    assert_identical(synchronized.state_dict(), model.state_dict())
    with pytest.raises(ValueError, match=r"would drop .*relu.*sync=True"):
        nn.SyncBatchNorm.convert_sync_batchnorm(bn_ext.convert(model, fuse_activation=True))
    assert model[0].activation == "relu"


def test_what_cannot_be_synchronized():
    with pytest.raises(ValueError, match="ghost"):
        bn_ext.convert(bn_ext.BatchNorm1d(3, ghost_batch_size=4), sync=True)
    with pytest.raises(ValueError, match="ghost"):
        bn_ext.SyncBatchNorm(3, ghost_batch_size=4)
    with pytest.raises(ValueError, match="lazy"):
        bn_ext.convert(nn.LazyBatchNorm1d(), sync=True)
    with pytest.raises(ValueError, match="needs sync=True"):
        bn_ext.convert(nn.BatchNorm1d(3), process_group="group")
