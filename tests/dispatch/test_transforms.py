"""Higher derivatives, torch.func, and the calls that go through PyTorch's operators."""

import copy

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad

import bn_ext
from tests.support.parity import assert_same_state, check_step, in_plain_torch, twins
from tests.support.random_calls import random_calls
from tests.support.targets import on_kernels

EXTRAS = [
    {},
    {"activation": "silu", "residual": True},
    {"activation": "gelu", "lengths": [3, 0, 2, 3], "residual": True},
    {"ghost_batch_size": 2, "channel_dim": -1, "residual": True},
]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("extras", EXTRAS, ids=str)
def test_every_kind_of_derivative(path, extras, training):
    double = {"dtype": torch.float64, "requires_grad": True}
    operands = [path.randn(size, **double) for size in ((4, 3, 3), 3, 3, (4, 3, 3))]
    mean, var = path.randn(2, 3, dtype=torch.float64).exp()

    def function(input, weight, bias, residual):
        given = extras | {"residual": residual if "residual" in extras else None}
        return bn_ext.batch_norm(input, mean, var, weight, bias, training, 0.0, **given)

    batched = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, operands, check_forward_ad=True, **batched)
    assert torch.autograd.gradgradcheck(function, operands, check_fwd_over_rev=True, **batched)


def gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])


def dual_tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def parameter_gradients(model, x):
    def loss(parameters, buffers, x):
        return func.functional_call(model, (parameters, buffers), x).sin().sum()

    return func.grad(loss)(dict(model.named_parameters()), dict(model.named_buffers()), x)


def rows_of_the_jacobian(model, x):
    y = model(x := x.clone().requires_grad_())
    gradients = torch.stack([x.detach().cos(), x.detach().sin()])
    return torch.vmap(lambda g: torch.autograd.grad(y, x, g, retain_graph=True))(gradients)


def ensemble(model, x):
    state = func.stack_module_state([model, copy.deepcopy(model)])
    return func.vmap(lambda *own: func.functional_call(model, own, x))(*state), state[1]


TRANSFORMS = {
    "gradient penalty": gradient_penalty,
    "forward AD": dual_tangent,
    "vectorized jacobian": lambda m, x: torch.autograd.functional.jacobian(m, x, vectorize=True),
    "vmap over backward": rows_of_the_jacobian,
    "grad": lambda m, x: func.grad(lambda x: m(x).sin().sum())(x),
    "functional_call": parameter_gradients,
    "vmap": lambda m, x: func.vmap(m)(torch.stack([x, x.cos()])),
    "ensemble": ensemble,
    "jvp": lambda m, x: func.jvp(m, (x,), (x.cos(),)),
    "jacrev": lambda m, x: func.jacrev(m)(x),
    "jacfwd": lambda m, x: func.jacfwd(m)(x),
    "hessian": lambda m, x: func.hessian(lambda x: m(x).sin().sum())(x),
    "functionalize": lambda m, x: func.functionalize(m)(x),
}


@pytest.mark.parametrize("mode", ["train", "eval", "untracked"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_agree_with_stock(path, name, mode):
    stock = nn.BatchNorm1d(3, track_running_stats=mode != "untracked").double()
    ours, stock = twins(stock.train(mode != "eval"), path)
    untracked = func.replace_all_batch_norm_modules_(copy.deepcopy(stock))
    input = path.randn(5, 3, dtype=torch.float64)
    try:
        expected = TRANSFORMS[name](stock, input)
    except RuntimeError:
        # Stock cannot update captured buffers under a transform. We may, or must refuse too.
        assert mode == "train"
        if name in ("vmap", "functionalize"):
            with pytest.raises(RuntimeError):
                TRANSFORMS[name](ours, input)
            return
        expected = TRANSFORMS[name](untracked, input)
        stock.num_batches_tracked.zero_()
        stock(input)
    torch.testing.assert_close(TRANSFORMS[name](ours, input), expected)
    assert_same_state(ours, stock)


@pytest.mark.parametrize("seed", range(3))
def test_the_plain_torch_formulation_keeps_the_same_promises(path, seed):
    for shape, call in random_calls(seed, 20, 5000, with_extras=True):
        check_step(path, shape, run=in_plain_torch, kernels=False, **call)
    offset = torch.randn(20_000, 4) + 1e4
    check_step(path, offset, run=in_plain_torch, kernels=False, momentum=1.0)


@pytest.mark.parametrize("options", [{}, {"momentum": None, "activation": "relu"}], ids=str)
def test_meta_tensors(path, options):
    with torch.device("meta"):
        layer = bn_ext.BatchNorm1d(3, **options)
        input = torch.randn(5, 3, 7, requires_grad=True)
    layer(input, lengths=[7] * 5).sum().backward()
    assert input.grad.is_meta and input.grad.shape == input.shape
    layer.to_empty(device=path.device).reset_parameters()
    with on_kernels(1):
        assert layer(path.randn(5, 3, 7)).isfinite().all()


@pytest.mark.parametrize("default", ["same", "meta"])
def test_a_default_device_keeps_the_kernels(path, default):
    layer, input = bn_ext.BatchNorm1d(3, device=path.device), path.randn(5, 3, requires_grad=True)
    with torch.device(path.device if default == "same" else default), on_kernels(2):
        layer(input).sum().backward()
    assert layer.num_batches_tracked == 1
