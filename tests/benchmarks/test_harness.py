"""The benchmark's checks refuse what is wrong, and it counts memory rightly."""

import pytest
import torch
from torch import nn

import bn_ext
from benchmarks.harness.footprint import footprint_of
from benchmarks.harness.operations import check
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Timings
from benchmarks.harness.training import Task, Trainer, loss_gap
from benchmarks.models.catalog import MODELS
from benchmarks.models.ceilings import norms_of, without_dropout, without_norms
from benchmarks.models.libraries import import_library
from benchmarks.suites import dropout, sweep

SETTINGS = Settings("cpu", torch.float32, [], [], 0, False, 0, 0, (100, 100))


def test_the_benchmark_times_neither_a_fallback_nor_a_wrong_result():
    input = torch.randn(9, 4)
    with pytest.raises(RuntimeError, match="did not run"):
        check(lambda: [input], lambda: [input], torch.float32)
    with pytest.raises(RuntimeError, match="is wrong"):
        check(lambda: [bn_ext.BatchNorm1d(4)(input)], lambda: [input], torch.float32)


def test_a_model_must_learn_as_stock_does_and_on_the_kernels():
    task = Task(*MODELS["small MLP"](), SETTINGS)
    with pytest.raises(RuntimeError, match="did not run"):
        loss_gap(Trainer(task.stock(), task), [Trainer(task.stock(), task)])
    wrong = bn_ext.convert(task.stock())
    nn.init.constant_(wrong[-3].weight, 3)
    with pytest.raises(RuntimeError, match="losses differ"):
        loss_gap(Trainer(task.stock(), task), [Trainer(wrong, task)])


def test_dropout_must_be_fused_and_drop():
    task = Task(*MODELS["small dropout MLP"](), SETTINGS)
    with pytest.raises(RuntimeError, match="not fused"):
        dropout.check_dropout(bn_ext.convert(task.stock()), task.stock(), task)
    with pytest.raises(RuntimeError, match="mean square"):
        dropout.check_dropout(bn_ext.convert(without_dropout(task.stock())), task.stock(), task)


@pytest.mark.parametrize("name", ["pose lifting", "PyG MLP", "PyG GIN"])
def test_the_ceilings_take_every_such_layer_out(name):
    model, (x, *edges) = MODELS[name]()
    inputs = (x[:1000], *edges)
    assert not torch.equal(model(*inputs), model(*inputs)) and norms_of(model)
    without_dropout(model)
    assert torch.equal(model(*inputs), model(*inputs))
    assert not norms_of(without_norms(model))


def test_held_and_peak_memory_of_a_known_step():
    input = torch.randn(1000, 100)
    model = nn.Sequential(nn.Linear(100, 100), nn.Tanh(), nn.Linear(100, 1))
    task = Task(model, [input], SETTINGS)
    held, peak = footprint_of(Trainer(task.stock(), task))
    # Tanh's output is kept. Backward adds the gradients on both sides of it.
    assert held == pytest.approx(input.nbytes, rel=0.05)
    assert peak == pytest.approx(3 * input.nbytes, rel=0.05)


@pytest.mark.parametrize(
    ("speeds", "loses"),
    [
        ([1.5], False),
        ([0.97], False),
        ([0.5, 1.2], False),
        ([0.5, 0.6, 1.0], False),
        ([0.5, 0.6, 0.9], True),
    ],
)
def test_the_sweep_believes_a_loss_only_if_it_repeats(speeds, loses):
    timings = (Timings({"stock": [each], "ours": [1.0]}, {}) for each in speeds)
    assert sweep.loses(sweep.settled(next(timings), timings.__next__)) == loses
    assert next(timings, None) is None


def test_importing_a_library_leaves_torch_as_it_was():
    before = set(vars(torch.jit))
    assert import_library("torch_geometric.nn").GINConv(nn.Identity())
    assert set(vars(torch.jit)) == before
