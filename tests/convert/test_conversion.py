import copy
import pickle

import pytest
import torch
from torch import nn

import bn_ext
from bn_ext._spec.call import OPTIONS
from tests.support.norms import Delegating, OwnArithmetic
from tests.support.parity import (
    assert_identical,
    assert_same_gradients,
    assert_same_state,
    randomized,
)
from tests.support.targets import on_kernels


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


class Inheriting(nn.BatchNorm1d):
    pass


class Further(Delegating):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.activation = nn.Tanh()

    def forward(self, x):
        return self.activation(super().forward(x))


class AnyRank(nn.modules.batchnorm._BatchNorm):
    def _check_input_dim(self, input):
        pass


class Synchronized(nn.SyncBatchNorm):
    pass


class OldSpelling(nn.BatchNorm1d):
    def forward(self, x):
        return super(self.__class__, self).forward(x) + 1


class WithCall(nn.BatchNorm1d):
    def __call__(self, x):
        return super().__call__(x) - 1


class OnOurs(bn_ext.BatchNorm1d):
    def forward(self, x):
        return super().forward(x) * 3


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize(
    "kind", [Inheriting, Delegating, Further, AnyRank, Synchronized, OldSpelling, WithCall, OnOurs]
)
def test_subclasses_are_reached(path, kind, sync):
    stock = randomized(nn.Sequential(kind(4), nn.ReLU())).to(path.device)
    ours = bn_ext.convert(copy.deepcopy(stock), fuse_activation=True, sync=sync)
    assert isinstance(ours[0], kind)
    assert isinstance(ours[0], bn_ext.SyncBatchNorm) == (sync or kind is Synchronized)
    assert repr(ours) == repr(stock)
    for duplicate in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert kinds(duplicate) == kinds(ours)
    input, gradient = path.randn(2, 9, 4)
    with on_kernels(3):
        output = ours(input)
        output.backward(gradient)
        torch.testing.assert_close(torch.fx.symbolic_trace(copy.deepcopy(ours))(input), output)
    expected = stock(input)
    expected.backward(gradient)
    torch.testing.assert_close(output, expected)
    assert_same_gradients(ours, stock)
    assert_same_state(ours, stock)
    assert kinds(bn_ext.revert(ours)) == kinds(stock)
    assert vars(ours[0]).keys() == vars(stock[0]).keys()


class SameName(nn.BatchNorm1d):
    def _normalize(self):
        pass


class OwnBatchNorm(nn.Module):
    running_var = None


def patched():
    layer = nn.BatchNorm1d(3)
    layer.forward = layer.forward
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: SameName(3), "_normalize of its own"),
        (patched, "replaced on the instance"),
        (lambda: OwnBatchNorm(), "not one that bn_ext knows"),
    ],
)
def test_a_norm_that_cannot_be_reached(make, reason):
    model = nn.ModuleDict({"fine": nn.BatchNorm1d(3), "odd": make()})
    before = kinds(model)
    for arguments in ({"sync": True}, {"frozen": True}):
        with pytest.raises(ValueError, match=f"'odd'.*{reason}"):
            bn_ext.convert(model, **arguments)
        assert kinds(model) == before
    with pytest.warns(UserWarning, match=f"left 1 of the norms.*'odd'.*{reason}"):
        bn_ext.convert(model)
    assert type(model.fine) is bn_ext.BatchNorm1d and type(model.odd) is before[2]


def test_a_lazy_subclass_stays_converted():
    class Lazy(nn.LazyBatchNorm1d):
        pass

    layer = bn_ext.convert(Lazy(), activation="relu")
    for _ in range(2):
        with on_kernels(1):
            assert layer(torch.randn(9, 4)).min() == 0


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("value", [True, "relu", nn.Tanh()], ids=str)
def test_an_attribute_of_the_users_own_is_no_option(name, value):
    stock = randomized(nn.BatchNorm1d(4))
    setattr(stock, name, value)
    ours = pickle.loads(pickle.dumps(bn_ext.convert(copy.deepcopy(stock))))
    assert repr(getattr(ours, name)) == repr(value)
    setattr(ours, name, value)
    input = torch.randn(9, 4)
    with on_kernels(1):
        torch.testing.assert_close(ours(input), stock(input))
    assert_same_state(ours, stock)
    assert getattr(bn_ext.revert(ours), name) is value


def test_options_apply_to_every_layer():
    model = randomized(nn.Sequential(nn.BatchNorm1d(4), Delegating(4), bn_ext.BatchNorm1d(4)))
    stock, input = copy.deepcopy(model).eval(), torch.randn(9, 4)
    bn_ext.convert(bn_ext.convert(model, frozen=True), ghost_batch_size=4)
    assert all(layer.frozen and layer.ghost_batch_size == 4 for layer in model)
    expected = stock(input)
    with on_kernels(3):
        torch.testing.assert_close(model(input), expected)
    assert_identical(model.state_dict(), stock.state_dict())


def test_an_option_that_a_layer_cannot_take_changes_nothing():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4, track_running_stats=False))
    with pytest.raises(ValueError, match=r"'1'.*frozen"):
        bn_ext.convert(model, frozen=True)
    with pytest.raises(TypeError, match="froze"):
        bn_ext.convert(model, froze=True)
    assert type(model[0]) is nn.BatchNorm1d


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
    for layer in synchronized:
        assert isinstance(layer, bn_ext.SyncBatchNorm) and isinstance(layer, nn.BatchNorm2d)
        assert layer.process_group == "group"
    assert type(bn_ext.revert(copy.deepcopy(synchronized[0]))) is nn.BatchNorm2d
    assert synchronized[1].activation == "silu"
    assert_identical(synchronized.state_dict(), model.state_dict())


def test_stocks_sync_converter_may_not_drop_an_extra():
    model = bn_ext.convert(randomized(nn.Sequential(nn.BatchNorm1d(3), nn.ReLU())))
    synchronized = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    assert type(synchronized[0]) is nn.SyncBatchNorm
    assert_identical(synchronized.state_dict(), model.state_dict())
    with pytest.raises(ValueError, match=r"would drop .*relu.*sync=True"):
        nn.SyncBatchNorm.convert_sync_batchnorm(bn_ext.convert(model, activation="relu"))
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


class OursInEvaluation(nn.BatchNorm1d):
    def forward(self, x):
        if not self.training:
            return super().forward(x)
        return nn.functional.batch_norm(x, self.running_mean, self.running_var, training=True)


@pytest.mark.parametrize("kind", [OwnArithmetic, OursInEvaluation])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_forward_that_passes_ours_by_does_what_it_did(kind, dtype):
    stock, input = randomized(kind(4)).to(dtype), torch.randn(9, 4, dtype=dtype)
    ours = bn_ext.convert(copy.deepcopy(stock))
    assert_identical(ours(input), stock(input))
    assert_identical(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "given", [{"frozen": True}, {"activation": "relu"}, {"sync": True}], ids=str
)
def test_a_forward_that_passes_ours_by_may_not_ignore_an_option(fresh_compiler, given, compiled):
    layer, input = bn_ext.convert(OursInEvaluation(4), **given), torch.randn(9, 4)
    run = torch.compile(layer, backend="bn_ext", fullgraph=True) if compiled else layer
    with on_kernels(1):
        run.eval()(input)
    with pytest.raises(Exception, match=f"did not leave this call.*{next(iter(given))}"):
        run.train()(input)
    assert not layer.running_mean.any()
