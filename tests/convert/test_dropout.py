"""Dropout as users reach it. tests/kernels/test_dropout.py has the masks themselves."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import bn_ext
from tests.support.checkpoints import CHECKPOINTS
from tests.support.parity import assert_identical, randomized
from tests.support.saved import saved_bytes
from tests.support.targets import on_kernels


def seeded_step(run, input):
    torch.manual_seed(1)
    input = input.clone().requires_grad_()
    output = run(input)
    output.sin().sum().backward()
    return output, input.grad


def assert_dropped(output, undropped, p):
    kept = output != 0
    torch.testing.assert_close(output, undropped * kept / (1 - p), rtol=1e-4, atol=1e-4)
    assert abs(kept.sum() / undropped.count_nonzero() - (1 - p)) < 0.05


@pytest.mark.parametrize("frozen", [False, True])
def test_the_option_applies_in_training_mode_only(path, frozen):
    layer = randomized(bn_ext.BatchNorm1d(40, dropout=0.25, frozen=frozen, device=path.device))
    twin, input = copy.deepcopy(layer), path.randn(100, 40)
    twin.dropout = 0
    with on_kernels():
        first, second = layer(input), layer(input)
        assert_dropped(first, twin(input), 0.25)
        assert not torch.equal(first != 0, second != 0)
        assert layer.eval()(input).all()
    assert layer.state_dict().keys() == nn.BatchNorm1d(40).state_dict().keys()
    assert pickle.loads(pickle.dumps(layer)).dropout == 0.25


def test_the_function_and_the_seed(path):
    input, (mean, var) = path.randn(100, 40), torch.ones(2, 40, device=path.device)

    def run(x, **options):
        return bn_ext.batch_norm(x, mean, var, frozen=True, **options)

    first, second = (
        seeded_step(lambda x: run(x, training=True, dropout=0.5), input) for _ in range(2)
    )
    assert_identical(first, second)
    assert_dropped(first[0], run(input), 0.5)
    assert run(input, dropout=0.5).all() and not run(input, training=True, dropout=1).any()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"activation": "silu"}, {"channel_dim": -1, "ghost_batch_size": 2}], ids=str
)
def test_higher_derivatives(path, options, training):
    operands = [
        path.randn(size, dtype=torch.float64, requires_grad=True)
        for size in ((4, 3, 3), 3, 3, (4, 3, 3))
    ]
    mean, var = path.randn(2, 3, dtype=torch.float64).exp()

    def function(input, weight, bias, residual):
        torch.manual_seed(1)
        given = options | {"residual": residual, "dropout": 0.4, "frozen": not training}
        return bn_ext.batch_norm(input, mean, var, weight, bias, True, 0.0, **given)

    assert torch.autograd.gradcheck(function, operands, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, operands, fast_mode=True)
    gradients = (
        torch.autograd.grad(function(*operands).sin().sum(), operands, create_graph=each)
        for each in (False, True)
    )
    torch.testing.assert_close(*gradients)


BLOCKS = {
    "no activation": lambda: [nn.BatchNorm1d(40), nn.Dropout(0.25)],
    "activation": lambda: [nn.BatchNorm1d(40), nn.ReLU(True), nn.Identity(), nn.Dropout(0.25)],
    "ReLU before": lambda: [nn.ReLU(), nn.BatchNorm1d(40), nn.Dropout(0.25, inplace=True)],
    "own activation": lambda: [bn_ext.BatchNorm1d(40, activation="gelu"), nn.Dropout(0.25)],
}


def block(name="activation"):
    return randomized(nn.Sequential(nn.Linear(40, 40), *BLOCKS[name]()))


def without_dropout(model, input):
    return copy.deepcopy(model)[:-1](input)


@pytest.mark.parametrize("way", ["container", "backend"])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_following_dropout_runs_in_the_norms_call(path, fresh_compiler, name, way):
    model, input = block(name).to(path.device), path.randn(100, 40)
    expected = without_dropout(model, input)
    if way == "container":
        run = pickle.loads(pickle.dumps(bn_ext.convert(model, fuse_dropout=True)))
    else:
        run = torch.compile(model, backend="bn_ext", options={"fuse_dropout": True})
    with on_kernels(2):
        output, _ = seeded_step(run, input)
    assert_dropped(output, expected, 0.25)
    # The Linear's input and weight, and the norm's input.
    assert saved_bytes(lambda: run(input.requires_grad_())) == 2 * input.nbytes + 40 * 40 * 4


def test_without_the_option_the_mask_is_stocks(fresh_compiler):
    stock, input = block(), torch.randn(100, 40)
    converted = bn_ext.convert(copy.deepcopy(stock), fuse_activation=True)
    reverted = bn_ext.revert(bn_ext.convert(copy.deepcopy(stock), fuse_dropout=True))
    assert vars(reverted).keys() == vars(stock).keys()
    for run in (converted, torch.compile(copy.deepcopy(stock), backend="bn_ext"), reverted):
        torch.testing.assert_close(seeded_step(run, input), seeded_step(stock, input))
    with pytest.raises(Exception, match="no option 'fuse'"):
        torch.compile(stock, backend="bn_ext", options={"fuse": True})(input)


def test_the_module_decides_on_each_call():
    model, input = bn_ext.convert(block(), fuse_dropout=True).eval(), torch.randn(100, 40)
    expected = without_dropout(model, input)
    assert type(model[-1]) is nn.Dropout and torch.equal(model(input), expected)
    model[-1].train()
    for model[-1].p in (0.1, 0.6):
        with on_kernels(1):
            assert_dropped(model(input), expected, model[-1].p)
    model[-1].p = 1.5
    with pytest.raises(ValueError, match="between 0 and 1"):
        model(input)


@pytest.mark.parametrize("name", BLOCKS)
def test_a_hook_sees_its_module_and_changes_no_mask(name):
    model, input, seen = bn_ext.convert(block(name), fuse_dropout=True), torch.randn(100, 40), []
    expected = seeded_step(model, input)
    model[-1].register_forward_hook(lambda *arguments: seen.append(arguments[-1]))
    found = seeded_step(model, input)
    torch.testing.assert_close(found, expected)
    assert seen[0] is found[0]


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize(
    "name", [each for each in CHECKPOINTS if "compiled" not in each and each != "backend"]
)
def test_a_checkpoint_sees_the_same_mask(name, watched):
    plain, input = bn_ext.convert(block(), fuse_dropout=True), torch.randn(100, 40)
    inner = CHECKPOINTS[name](copy.deepcopy(plain))

    def run(x):
        # It hooks every module, here in the first pass alone.
        with (
            FlopCounterMode(display=False)
            if watched and name == "reentrant"
            else contextlib.nullcontext()
        ):
            return inner(x)

    torch.testing.assert_close(seeded_step(run, input), seeded_step(plain, input))


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor", "bn_ext"])
def test_a_compiled_backward_uses_forwards_mask(fresh_compiler, compiler, checkpointed):
    layer, input = bn_ext.BatchNorm1d(40, dropout=0.25), torch.randn(100, 40)

    def twice(x):
        return torch.stack([layer(x), layer(x)]).sin()

    run = CHECKPOINTS["non-reentrant"](twice) if checkpointed else twice
    compiled = torch.compile(run, backend=compiler, fullgraph=True)
    with on_kernels():
        output, gradient = seeded_step(compiled, input)
    kept = output != 0
    assert not torch.equal(*kept) and not torch.equal(compiled(input) != 0, kept)
    expected = seeded_step(
        lambda x: (F.batch_norm(x, None, None, training=True) * kept / 0.75).sin(), input
    )
    torch.testing.assert_close((output, gradient), expected, rtol=1e-4, atol=1e-4)
