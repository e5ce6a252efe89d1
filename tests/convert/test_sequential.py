"""`convert(fuse_activation=True)`: the container fuses as it runs, and each child stays itself."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.modules import module as hooks
from torch.nn.utils import fuse_conv_bn_eval
from torch.utils.mkldnn import to_mkldnn

import bn_ext
from bn_ext._spec.activations import ACTIVATIONS
from tests.support.parity import (
    assert_same_gradients,
    assert_same_state,
    fused_activations,
    randomized,
)
from tests.support.targets import on_kernels


def twins(*layers, device="cpu"):
    stock = randomized(nn.Sequential(*layers)).to(device)
    return bn_ext.convert(copy.deepcopy(stock), fuse_activation=True), stock


def block(activation=nn.ReLU):
    return twins(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), activation())


def image():
    return torch.randn(5, 3, 4, 4)


def step(ours, stock, input):
    """Checks a training step against stock's. Returns what each norm fused."""
    with on_kernels(), fused_activations() as fused:
        torch.manual_seed(1)
        output = ours(input.clone())
        output.sin().sum().backward()
    torch.manual_seed(1)
    expected = stock(input.clone())
    expected.sin().sum().backward()
    torch.testing.assert_close(output, expected)
    assert_same_gradients(ours, stock)
    assert_same_state(ours, stock)
    return fused


@pytest.mark.parametrize("name", [name for name, each in ACTIVATIONS.items() if each.module])
def test_each_activation_is_fused_and_stays_in_its_place(path, name):
    activation = ACTIVATIONS[name].module(*[0.3] * (name == "leaky_relu"))
    ours, stock = twins(nn.BatchNorm1d(4), activation, nn.Linear(4, 2), device=path.device)
    bn_ext.convert(ours, fuse_activation=True)
    assert ours[0].activation is None and type(ours[1]) is type(activation)
    assert step(ours, stock, path.randn(9, 4)) == [name]
    assert repr(ours) == repr(stock) and type(bn_ext.revert(ours)) is nn.Sequential


def norm():
    return nn.BatchNorm1d(4)


def dense():
    return nn.Linear(4, 4, bias=False)


class Block(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Branching(nn.Sequential):
    def forward(self, x):
        return self[0](x) + self[1](x)


class OtherReLU(nn.ReLU):
    def forward(self, x):
        return x.abs()


SEQUENCES = {
    "in place": (lambda: [norm(), nn.ReLU(True)], ["relu"]),
    "identity": (lambda: [norm(), nn.Identity(), nn.ReLU()], ["relu"]),
    "idle dropout": (lambda: [norm(), nn.Dropout(0), nn.Dropout().eval(), nn.SiLU()], ["silu"]),
    "live dropout": (lambda: [norm(), nn.Dropout(), nn.SiLU()], [None]),
    "shared norm": (lambda: [shared := norm(), nn.ReLU(), shared, nn.Tanh()], ["relu", None]),
    "ReLU before": (lambda: [dense(), nn.ReLU(True), norm()], ["relu_first"]),
    "ReLU before and after": (lambda: [dense(), nn.ReLU(), norm(), nn.ELU()], ["elu"]),
    "ReLU of the caller's tensor": (lambda: [nn.ReLU(True), norm()], [None]),
    "approximate GELU": (lambda: [norm(), nn.GELU("tanh")], [None]),
    "scaled ELU": (lambda: [norm(), nn.ELU(2)], [None]),
    "subclass of the activation": (lambda: [norm(), OtherReLU()], [None]),
    "subclass of the container": (lambda: [Block(norm(), nn.ReLU())], ["relu"]),
    "container with a forward of its own": (lambda: [Branching(norm(), nn.ReLU())], [None]),
    "own activation": (lambda: [bn_ext.BatchNorm1d(4, activation="gelu"), nn.ReLU()], ["gelu"]),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_what_is_fused(name):
    layers, expected = SEQUENCES[name]
    ours, stock = twins(*layers())
    for duplicate in (copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))):
        assert step(duplicate(ours), copy.deepcopy(stock), torch.randn(9, 4)) == expected


def test_slices_and_swapped_children():
    ours, stock = block()
    assert step(ours[:2], stock[:2], image()) == [None]
    assert step(ours[:3], stock[:3], image()) == ["relu"]
    ours[2] = stock[2] = nn.Tanh()
    assert step(ours, stock, image()) == [None]
    ours[2] = stock[2] = nn.Mish()
    assert step(ours, stock, image()) == ["mish"]


def test_converting_or_reverting_a_slice_leaves_the_whole_as_it_was():
    ours, stock = block(nn.SiLU)
    input = image()
    bn_ext.revert(ours[:3])
    torch.testing.assert_close(ours(input), stock(input))
    bn_ext.convert(ours[1:], fuse_activation=True)
    torch.testing.assert_close(ours(input), stock(input))


HOOKS = {
    "after the norm": lambda m, hook: m[1].register_forward_hook(hook),
    "before the activation": lambda m, hook: m[2].register_forward_pre_hook(hook),
    "after the activation": lambda m, hook: m[2].register_forward_hook(hook),
    "backward": lambda m, hook: m[2].register_full_backward_hook(hook),
    "before backward": lambda m, hook: m[1].register_full_backward_pre_hook(hook),
    "global": lambda _, hook: hooks.register_module_forward_hook(hook),
    "global before": lambda _, hook: hooks.register_module_forward_pre_hook(hook),
    "global backward": lambda _, hook: hooks.register_module_full_backward_hook(hook),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_later_hook_sees_what_it_would_in_stock(name):
    def watch(model):
        seen = []
        with HOOKS[name](model, lambda _, *values: seen.append(values)):
            model(input.clone().requires_grad_()).sin().sum().backward()
        return seen

    (ours, stock), input = block(), image()
    with on_kernels():
        seen = watch(ours)
    assert seen
    torch.testing.assert_close(seen, watch(stock), rtol=1e-4, atol=1e-5)
    assert step(ours, stock, input) == ["relu"]


def test_a_forward_that_was_replaced_on_the_activation():
    ours, stock = block()
    ours[2].forward = stock[2].forward = torch.tanh
    assert step(ours, stock, image()) == [None]


def folded_into_the_convolution(model):
    model[0], model[1] = fuse_conv_bn_eval(model[0], model[1]), nn.Identity()
    return model


def on_mkldnn(model):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    converted = to_mkldnn(model)
    return lambda x: converted(x.to_mkldnn()).to_dense()


TOOLS = {
    "fuse_conv_bn_eval": folded_into_the_convolution,
    "to_mkldnn": on_mkldnn,
    "convert_sync_batchnorm": nn.SyncBatchNorm.convert_sync_batchnorm,
    "export": lambda model: torch.export.export(model, (image(),)).module(),
    "strict export": lambda model: torch.export.export(model, (image(),), strict=True).module(),
    "FX": torch.fx.symbolic_trace,
}


@pytest.mark.parametrize("name", TOOLS)
def test_no_tool_loses_the_activation(name):
    (ours, stock), input = block(), image()
    torch.testing.assert_close(TOOLS[name](ours.eval())(input), stock.eval()(input))


@pytest.mark.parametrize("name", ["fuse_conv_bn_eval", "to_mkldnn", "convert_sync_batchnorm"])
def test_a_tool_may_not_drop_a_layers_own_activation(name):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), bn_ext.BatchNorm2d(4, activation="relu")).eval()
    with pytest.raises(ValueError, match=r"would drop .*relu"):
        TOOLS[name](model)
