"""A checkpoint's second pass gives what the first gave, and the statistics update exactly once."""

import contextlib
import copy
import functools

import pytest
import torch
from torch import nn
from torch.autograd.forward_ad import dual_level
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import bn_ext
from tests.support.checkpoints import CHECKPOINTS, POLICIES, gradients, selectively, wrapped
from tests.support.parity import (
    assert_identical,
    assert_same_gradients,
    assert_same_state,
    in_plain_torch,
    randomized,
    twins,
)
from tests.support.targets import on_kernels


@pytest.mark.parametrize("policy", POLICIES)
def test_selective_checkpointing_is_exact(path, policy):
    layer = randomized(bn_ext.BatchNorm1d(8, device=path.device))
    twin, input = copy.deepcopy(layer), path.randn(16, 8)
    with on_kernels():
        found = gradients(selectively(lambda x: (x + 0.5 * layer(x)).tanh(), policy), layer, input)
    assert_identical(found, gradients(lambda x: (x + 0.5 * twin(x)).tanh(), twin, input))
    assert_identical(layer.state_dict(), twin.state_dict())


@pytest.mark.parametrize("policy", ["mul", "add", "allocations", "nothing"])
def test_selective_checkpointing_in_plain_torch(policy):
    ours, stock = twins(nn.BatchNorm1d(8), torch.empty(0))
    input, plain = torch.randn(16, 8), in_plain_torch(ours)
    found = gradients(selectively(lambda x: (x + 0.5 * plain(x)).tanh(), policy), ours, input)
    expected = gradients(lambda x: (x + 0.5 * stock(x)).tanh(), stock, input)
    torch.testing.assert_close(found, expected)
    assert_same_state(ours, stock)


SURROUNDINGS = {
    "function mode": BaseTorchFunctionMode,
    "FLOP counter": lambda: FlopCounterMode(display=False),
    "dual level": dual_level,
    "default device": lambda: torch.device("cpu"),
}


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("name", SURROUNDINGS)
def test_a_mode_in_only_one_pass(path, name, first):
    layers = nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.SiLU(), nn.BatchNorm1d(4)
    ours, stock = twins(nn.Sequential(*layers, nn.Tanh()), path)
    bn_ext.convert(ours, fuse_activation=True)
    input = path.randn(16, 4)
    with on_kernels(6):
        with SURROUNDINGS[name]() if first else contextlib.nullcontext():
            loss = checkpoint(ours, input, use_reentrant=False).square().sum()
        with contextlib.nullcontext() if first else SURROUNDINGS[name]():
            loss.backward()
    stock(input).square().sum().backward()
    assert_same_gradients(ours, stock)
    assert_same_state(ours, stock)


class InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, action):
        ctx.action = action
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.action(gradient)
        return gradient, None


@pytest.mark.parametrize("where", ["tensor hook", "hook in a checkpoint", "function"])
def test_a_layer_that_trains_during_backward(path, where):
    ours, stock = twins(nn.BatchNorm1d(4), path)
    input = path.randn(16, 4, requires_grad=True)

    def model(layer, x):
        if where == "function":
            return InBackward.apply(x, layer).sin()
        layer(y := x.cos())
        if y.requires_grad:
            y.register_hook(lambda gradient: (layer(gradient), None)[1])
        return y.sin()

    for _ in range(3):
        run = functools.partial(model, ours)
        is_checkpointed = "checkpoint" in where
        (
            checkpoint(run, input, use_reentrant=True) if is_checkpointed else run(input)
        ).sum().backward()
        model(stock, input).sum().backward()
    assert ours.num_batches_tracked >= 3
    assert_same_state(ours, stock)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_first_pass_that_leaves_the_update_to_the_second(fresh_compiler, compiled):
    ours, stock = twins(nn.BatchNorm1d(4), torch.empty(0))
    run = torch.compile(ours) if compiled else ours

    def segment(x):
        ours.track_running_stats = torch.is_grad_enabled()
        return run(x)

    for input in torch.randn(3, 16, 4):
        checkpoint(segment, input.clone().requires_grad_(), use_reentrant=True).sum().backward()
        stock(input)
    assert_same_state(ours, stock)


class Thrice(nn.Module):
    """One layer takes a row, a batch that moves its statistics, and the row again."""

    def __init__(self):
        super().__init__()
        self.norm = bn_ext.BatchNorm1d(4, momentum=0.5, allow_single_element=True)

    def forward(self, x):
        return torch.cat([self.norm(x[:1]), self.norm(x * 3 + 5), self.norm(x[:1])]).tanh()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_single_element_is_recomputed_with_the_statistics_of_its_time(fresh_compiler, name):
    plain = randomized(Thrice())
    model, batches = copy.deepcopy(plain), torch.randn(2, 9, 4)
    found = []
    for run in (CHECKPOINTS[name](model), plain):
        inputs = batches.clone().requires_grad_()
        loss = sum(run(each).square().sum() for each in inputs)
        for _ in range(1 if name in ("selective", "composable") or "compiled" in name else 2):
            loss.backward(retain_graph="compiled" not in name)
        found.append(inputs.grad)
    torch.testing.assert_close(*found)
    assert_same_gradients(model, plain)
    assert_same_state(model, plain)


def test_a_recomputation_that_cannot_find_its_first_pass_names_the_option():
    class Hidden(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return layer(x)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, gradient):
            return layer(*ctx.saved_tensors) * gradient

    layer = bn_ext.BatchNorm1d(4, allow_single_element=True)
    with pytest.raises(RuntimeError, match="allow_single_element"):
        Hidden.apply(torch.randn(1, 4, requires_grad=True)).sum().backward()


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor", "bn_ext"])
def test_two_compiled_forwards_then_one_backward(
    path, fresh_compiler, kernels_at_any_size, compiler
):
    ours, stock = twins(nn.Sequential(nn.BatchNorm1d(4, momentum=None), nn.Tanh()), path)
    compiled = torch.compile(wrapped(False)(ours), backend=compiler, fullgraph=True)
    first, second = path.randn(2, 9, 4)
    with on_kernels():
        (compiled(first) * compiled(second)).sum().backward()
    (stock(first) * stock(second)).sum().backward()
    assert_same_gradients(ours, stock)
    assert_same_state(ours, stock)


def test_nothing_is_skipped_on_a_guess():
    """Neither a function's name nor an earlier call makes a call in backward a repeat."""
    ours, stock = twins(nn.BatchNorm1d(4), input := torch.randn(16, 4, requires_grad=True))
    for layer in (ours, stock):

        def unpack_hook(gradient, layer=layer):
            layer(gradient)

        with torch.no_grad():
            layer(input)
        output = InBackward.apply(input, unpack_hook)
        output.register_hook(unpack_hook)
        output.square().sum().backward()
    assert ours.num_batches_tracked == 3
    assert_same_state(ours, stock)


def test_a_pass_without_tracking_in_between_doubles_no_update():
    layer, input = bn_ext.BatchNorm1d(4), torch.randn(8, 4, requires_grad=True)
    output = checkpoint(layer, input, use_reentrant=True)
    layer.track_running_stats = False
    with torch.no_grad():
        layer(input)
    layer.track_running_stats = True
    output.square().sum().backward()
    assert layer.num_batches_tracked == 1
