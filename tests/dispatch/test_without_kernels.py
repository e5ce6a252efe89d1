"""Where the kernels cannot run, a plain call is stock's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.composite_compliance import check_all_permutations
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import bn_ext
from tests.support.parity import assert_identical, assert_same_state, randomized, without_kernels


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"track_running_stats": False}], ids=str
)
def test_it_runs_stocks_operators_and_no_others(options, training):
    stock = randomized(nn.Sequential(nn.BatchNorm1d(4, **options), nn.ReLU())).train(training)
    ours, found = bn_ext.convert(copy.deepcopy(stock), fuse_activation=True), []
    input = torch.randn(9, 4, 3, requires_grad=True)
    for model in (ours, stock):
        with without_kernels(), Operators() as operators:
            gradients = torch.autograd.grad(model(input).sum(), [input, *model.parameters()])
        found.append((gradients, model.state_dict(), sorted(operators.seen)))
    assert_identical(found[0][:2], found[1][:2])
    assert found[0][2] == found[1][2]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_updates_once(reentrant):
    stock, input = nn.BatchNorm1d(4, momentum=None), torch.randn(9, 4, requires_grad=True)
    ours = bn_ext.convert(copy.deepcopy(stock))
    for scale in (1, 2):
        with without_kernels():
            checkpoint(ours, input * scale, use_reentrant=reentrant).square().sum().backward()
        stock(input * scale)
    assert_same_state(ours, stock)


def test_dropout_is_stocks():
    layer, input = bn_ext.BatchNorm1d(4, dropout=0.5), torch.randn(9, 4)
    with without_kernels(), torch.random.fork_rng():
        output = layer(input)
    assert_identical(output, F.dropout(nn.BatchNorm1d(4)(input)))


def test_a_subclass_without_storage_of_its_own():
    stock, input = randomized(nn.BatchNorm1d(3)).eval(), torch.randn(5, 3)
    with bn_ext.explain() as explanation:
        output = bn_ext.convert(copy.deepcopy(stock))(TwoTensor(input, -input))
    assert_identical(output.b, stock(-input))
    assert "TwoTensor" in explanation.fallbacks[0]


def test_composite_compliance():
    arguments = torch.randn(4, 3), torch.zeros(3), torch.ones(3)
    compared = []

    def compare(found, expected):
        compared.append(torch.testing.assert_close(found, expected))

    check_all_permutations(bn_ext.batch_norm, arguments, {"training": True}, compare)
    assert compared
