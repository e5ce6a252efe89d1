"""`pool_statistics` makes the update that one batch of all the values would have made."""

import copy

import pytest
import torch
from torch import nn

import bn_ext
from tests.support.checkpoints import CHECKPOINTS
from tests.support.norms import Frozen, OwnArithmetic
from tests.support.parity import assert_identical, assert_same_state, in_plain_torch, twins
from tests.support.targets import on_kernels


def uneven_batches(path):
    return [path.randn(size, 4, 3) * size + 100 * size for size in (7, 2, 0, 12)]


@pytest.mark.parametrize("route", [lambda layer: layer, in_plain_torch], ids=["kernels", "plain"])
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("options", [{}, {"ghost_batch_size": 4}, {"renorm": (2, 1)}], ids=str)
def test_one_update_from_uneven_batches(path, options, momentum, route):
    ours, stock = twins(nn.BatchNorm1d(4, momentum=momentum), path)
    bn_ext.convert(ours, **options)
    for _ in range(2):
        before, batches = copy.deepcopy(ours), uneven_batches(path)
        before.track_running_stats = False
        with bn_ext.pool_statistics(ours):
            for batch in batches:
                output = route(ours)(batch)
                output.sum().backward()
                torch.testing.assert_close(output, before(batch), rtol=1e-4, atol=1e-4)
            assert_identical(ours.state_dict(), before.state_dict())
        stock(torch.cat(batches))
        assert_same_state(ours, stock)


def test_a_momentum_of_one_replaces_the_statistics_with_those_of_the_valid_values(target):
    layer = bn_ext.BatchNorm1d(4, allow_single_element=True, device=target.device)
    input, mask = target.randn(41, 4) + 1e4, target.randn(41) > -1
    mask[-1] = True
    with bn_ext.pool_statistics(layer, momentum=1.0), torch.no_grad(), on_kernels():
        for rows, valid in zip(input.split(8), mask.split(8), strict=True):
            layer(rows, mask=valid)
    exact = input[mask].double()
    torch.testing.assert_close(layer.running_mean, exact.mean(0).float())
    torch.testing.assert_close(layer.running_var, exact.var(0).float())
    assert layer.num_batches_tracked == 1 and layer.momentum == 0.1


WAYS = CHECKPOINTS | {
    "backend alone": lambda model: torch.compile(model, backend="bn_ext", fullgraph=True),
    "Inductor": lambda model: torch.compile(model, fullgraph=True),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", WAYS)
def test_checkpoints_and_compilers(fresh_compiler, name):
    batches = torch.randn(3, 8, 4) + torch.arange(3).view(3, 1, 1)
    ours, stock = twins(nn.Sequential(nn.BatchNorm1d(4), nn.Tanh()), batches)
    run = WAYS[name](ours)

    def step(batch):
        run(batch.clone().requires_grad_()).sum().backward()

    # What was compiled outside the block must not serve inside it, nor the other way round.
    for _ in range(2):
        step(batches[0])
        stock(batches[0])
        with bn_ext.pool_statistics(ours):
            list(map(step, batches))
        stock(batches.flatten(0, 1))
    assert_same_state(ours, stock)


def test_layers_that_make_no_update_stay_as_they_are():
    layers = bn_ext.BatchNorm1d(4, frozen=True), Frozen(4), bn_ext.BatchNorm1d(4).eval()
    model = nn.Sequential(*layers, bn_ext.BatchNorm1d(4, track_running_stats=False))
    unused = bn_ext.BatchNorm1d(4, momentum=None)
    both = nn.ModuleList([model, unused])
    before = copy.deepcopy(both.state_dict())
    with bn_ext.pool_statistics(both):
        model(torch.randn(8, 4))
    assert_identical(both.state_dict(), before)


def test_an_exception_changes_nothing():
    layer = bn_ext.BatchNorm1d(4)
    with pytest.raises(KeyError), bn_ext.pool_statistics(layer):
        layer(torch.randn(8, 4))
        raise KeyError
    assert_identical(layer.state_dict(), nn.BatchNorm1d(4).state_dict())
    layer(torch.randn(8, 4))
    assert layer.num_batches_tracked == 1


def test_what_cannot_be_pooled_is_named():
    for norm, problem in ((nn.BatchNorm1d(4), "not converted"), (bn_ext.LazyBatchNorm1d(), "lazy")):
        with (
            pytest.raises(ValueError, match=f"'odd'.*{problem}"),
            bn_ext.pool_statistics(nn.ModuleDict({"odd": norm})),
        ):
            pass
    layer = bn_ext.convert(OwnArithmetic(4))
    with bn_ext.pool_statistics(layer):
        with pytest.raises(ValueError, match="already"), bn_ext.pool_statistics(layer):
            pass
        with pytest.raises(RuntimeError, match="pool_statistics"):
            layer(torch.randn(8, 4))
