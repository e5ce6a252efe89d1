"""Each condition under which a norm must stay, and the reason that `fold` gives."""

import gc
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import bn_ext
from tests.support.folding import assert_same_output, checked_fold


class Net(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in (
            {"layer": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4)} | modules
        ).items():
            self.add_module(name, module)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def layer_first(net, x):
    return net.norm(net.layer(x))


def norm_first(net, x):
    return net.layer(net.norm(x))


both_orders = pytest.mark.parametrize("order", [layer_first, norm_first])


def assert_stays(model, reason, shape=(4, 4)):
    folded, reasons = checked_fold(model, torch.randn(shape))
    assert reason in reasons["norm"]
    return folded


def stores(net, x):
    net.features = net.layer(x)
    return net.norm(net.features)


def overwrites(net, x):
    view, y = x[:], net.norm(x)
    view.clamp_(max=100)  # changes nothing in the example
    return net.layer(y)


# Most leave the example's output as it is, so that the final comparison could not catch them.
FORWARDS = {
    "something else uses its input": lambda n, x: n.norm(y := n.layer(x)) + (y > 100),
    "something else uses its output": lambda n, x: n.layer(y := n.norm(x)) + (y > 100),
    "else uses its input": lambda n, x: n.norm(y := n.layer(x)) + (y.numpy().max() > 100),
    "returns or stores its input": lambda n, x: (n.norm(y := n.layer(x)), y),
    "returns or stores its output": lambda n, x: (n.layer(y := n.norm(x)), y),
    "stores its input": stores,
    "may be overwritten": overwrites,
    "no Linear or convolution makes": lambda n, x: n.norm(n.layer(x).clamp_(max=100)),
    "no Linear or convolution takes": lambda n, x: n.layer(F.dropout(n.norm(x), 1e-9)),
    "convolution takes its output": lambda n, x: n.layer(torch.cat([n.norm(x), x])),
    "it is called more than once": lambda n, x: n.norm(n.norm(n.layer(x))),
    "'layer' is called more than once": lambda n, x: n.norm(n.layer(n.layer(x))),
    "the example does not call it": lambda n, x: n.layer(x),
    "weights of 'layer' are used": lambda n, x: layer_first(n, x) + (n.layer.weight > 100),
    "of 'layer' are used elsewhere": lambda n, x: norm_first(n, x) + (n.layer.bias.data > 100),
    "its tensors are used elsewhere": lambda n, x: layer_first(n, x) + n.norm.running_mean,
    "does not give the original's output": lambda n, x: layer_first(n, x) / n.norm.num_features,
}


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("reason", FORWARDS)
def test_what_the_forward_does(reason, converted):
    model = Net(FORWARDS[reason])
    folded = assert_stays(bn_ext.convert(model) if converted else model, reason)
    assert type(folded.norm) is nn.BatchNorm1d


def test_a_fold_that_fails_the_comparison_costs_no_other():
    blocks = [Net(layer_first) for _ in range(5)]
    blocks[3].function = lambda net, x: layer_first(net, x) * isinstance(net.norm, nn.BatchNorm1d)
    assert list(checked_fold(nn.Sequential(*blocks), torch.randn(3, 4))[1]) == ["3.norm"]


@both_orders
def test_tied_weights(order):
    model = Net(lambda net, x: order(net, x) + net.other(x), other=nn.Linear(4, 4))
    model.other.weight = model.layer.weight
    folded = assert_stays(model, "weights of 'layer' are used elsewhere")
    assert folded.other.weight is folded.layer.weight


@both_orders
@pytest.mark.parametrize("name", ["layer", "norm"])
def test_a_module_with_a_second_name(order, name):
    model = Net(order)
    model.alias = getattr(model, name)
    assert_stays(model, "used elsewhere")


@both_orders
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda net: parametrizations.weight_norm(net.layer), "weight of 'layer' is parametrized"),
        (lambda net: parametrize.register_parametrization(net.layer, "bias", nn.Tanh()), "bias of"),
        (
            lambda net: parametrize.register_parametrization(net.norm, "bias", nn.Tanh()),
            "it is par",
        ),
        (lambda net: prune.l1_unstructured(net.layer, "weight", 0.5), "a hook watches its"),
        (lambda net: net.layer.register_forward_hook(lambda *_: None), "a hook watches"),
        (lambda net: net.norm.register_forward_pre_hook(lambda *_: None), "a hook watches it"),
        (lambda net: setattr(net.norm, "forward", net.norm.forward), "replaced on the instance"),
    ],
)
def test_parametrizations_and_hooks(order, change, reason):
    model = Net(order)
    change(model)
    assert_stays(model, reason)


@both_orders
def test_a_hook_on_a_container_between_them(order):
    model = Net(order, layer=nn.Sequential(nn.Identity(), nn.Linear(4, 4)))
    model.layer.register_forward_hook(lambda *_: None)
    assert_stays(model, "a hook watches its")


def test_a_hook_around_both_does_no_harm():
    model, seen = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), []
    model.register_forward_hook(lambda *_: None)
    model[2].register_forward_hook(lambda module, *_: seen.append(module))
    folded, reasons = checked_fold(model, torch.randn(3, 4))
    assert not reasons and folded[-1] in seen


def test_garbage_is_no_use():
    def forward(net, x):
        cycle = [net.layer(x)]
        cycle.append(cycle)
        return net.norm(cycle[0])

    assert not checked_fold(Net(forward), torch.randn(3, 4))[1]


def test_a_global_hook():
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_stays(Net(layer_first), "a hook watches it")


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda: nn.Conv1d(4, 4, 3, padding=1), "pads its output with zeros"),
        (lambda: nn.Conv1d(4, 4, 3, padding="same"), "pads its output with zeros"),
        (lambda: nn.Sequential(nn.ZeroPad1d(1), nn.Conv1d(4, 4, 3)), "padded with a constant"),
        (lambda: nn.ConvTranspose1d(4, 4, 3), "transposed"),
    ],
)
def test_zeros_after_the_norm(layer, reason):
    assert_stays(Net(norm_first, layer=layer()), reason, (2, 4, 5))


@both_orders
def test_a_layer_that_acts_on_another_dimension(order):
    assert_stays(Net(order), "acts on another dimension", (2, 4, 4))
    # Without a batch, a convolution's channels come first.
    assert_stays(Net(order, layer=nn.Conv1d(4, 4, 1)), "acts on another dimension", (4, 4))


class IgnoresBias(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight)


class Standardized(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight / self.weight.std(), self.bias)


class OwnForward(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).clamp(max=100)


@both_orders
def test_subclasses_with_their_own_forward(order):
    folded = assert_stays(Net(order, layer=IgnoresBias(4, 4, bias=False)), "bias of 'layer'")
    assert folded.layer.bias is None
    assert_stays(Net(order, layer=Standardized(4, 4)), "weight of 'layer'")
    assert_stays(Net(order, norm=OwnForward(4)), "forward of its own")


def test_statistics_of_the_batch():
    norm = nn.BatchNorm1d(4, track_running_stats=False)
    assert_stays(Net(layer_first, norm=norm), "statistics of each batch")


def test_a_norm_for_each_domain():
    def forward(net, x, domain=0):
        return (net.norm, net.others[0])[domain](net.layer(x))

    model = Net(forward, others=nn.ModuleList([nn.BatchNorm1d(4)]))
    folded = assert_stays(model, "the example skips 'others.0'")
    assert_same_output(folded, model, torch.randn(3, 4), 1)


def test_a_head_that_the_example_skips():
    def forward(net, x, head="layer"):
        return getattr(net, head)(net.norm(net.block(x).relu()))

    # The skipped head may see the output of `norm`, but nothing inside the block.
    model = Net(forward, block=Net(layer_first), other=nn.Linear(4, 4))
    folded, reasons = checked_fold(model, torch.randn(3, 4))
    assert list(reasons) == ["norm"] and "the example skips 'other'" in reasons["norm"]
    assert_same_output(folded, model, torch.randn(3, 4), "other")


def test_a_container_that_is_indexed_keeps_its_length():
    def forward(net, x):
        return net.steps[2](net.steps(x))

    steps = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Sigmoid())
    folded, reasons = checked_fold(Net(forward, steps=steps), torch.randn(3, 4))
    assert list(reasons) == ["norm"] and type(folded.steps[1]) is nn.Identity


class RandomGraph(nn.Module):
    """Each step reads earlier values, and some call a module that another step calls too."""

    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.rank = draw.choice([2, 3, 3])
        self.layers, self.steps = nn.ModuleList(), []
        for index in range(14):
            kind = draw.choices(["new", "again", "add", "overwrite", "join"], [20, 1, 2, 1, 2])[0]
            if kind == "new" or not self.layers:
                kind = "new"
                self.layers.append(draw.choice(self._builders(draw))())
            elif kind == "join":
                self.layers.append(
                    nn.Linear(8, 4) if self.rank == 2 else nn.Conv1d(8, 4, 1, groups=2)
                )
            which = draw.randrange(len(self.layers)) if kind == "again" else len(self.layers) - 1
            if kind == "again" and getattr(self.layers[which], "weight", None) is not None:
                kind = "again" if self.layers[which].weight.numel() == 4 else "add"
            first = index if draw.random() < 0.9 else draw.randint(0, index)
            self.steps.append((kind, which, first, draw.randint(0, index)))
        self.returned = draw.randrange(15)

    def _builders(self, draw):
        activation = draw.choice([None, None, "relu", "relu_first", "silu"])
        bias = draw.random() < 0.5
        builders = [
            *[lambda: nn.BatchNorm1d(4, affine=bias)] * 2,
            *[lambda: bn_ext.BatchNorm1d(4, activation=activation, bias=bias)] * 2,
            *[lambda: nn.Linear(4, 4, bias)] * (4 if self.rank == 2 else 1),
            *(nn.Dropout, nn.Identity, nn.Tanh, lambda: nn.LeakyReLU(0.5, inplace=True)),
        ]
        mode, groups = draw.choice(["zeros", "reflect", "circular"]), draw.choice([1, 2, 4])
        convolutions = [
            lambda: nn.Conv1d(4, 4, 1, groups=groups, bias=bias),
            lambda: nn.Conv1d(4, 4, 3, padding=1, padding_mode=mode, groups=groups, bias=bias),
            lambda: nn.ConvTranspose1d(4, 4, 3, padding=1, groups=groups, bias=bias),
        ]
        return builders + (convolutions if self.rank == 3 else [])

    def forward(self, x):
        values = [x]
        for kind, which, first, second in self.steps:
            a, b = values[first], values[second]
            if kind == "add":
                values.append(a + b)
            elif kind == "overwrite":
                b.mul_(0.5)
                values.append(a)
            else:
                values.append(self.layers[which](torch.cat([b, a], 1) if kind == "join" else a))
        # Every value counts, so that no wrong fold can hide in a step that nothing uses.
        read = {first for _, _, first, _ in self.steps}
        return [each for i, each in enumerate(values) if i not in read or i == self.returned]


@pytest.fixture
def quick_collections():
    """`fold` may collect garbage, which need not go through every library for each graph."""
    gc.freeze()
    yield
    gc.unfreeze()


def test_random_graphs(quick_collections):
    total = left = 0
    for seed in range(80):
        model = RandomGraph(seed).double()
        x = torch.randn(3, *[4] * (model.rank - 1)).double()
        _, reasons = checked_fold(model, x, tolerance=1e-12)
        # The analysis must be right by itself, without the comparison behind it.
        assert not any("original's output" in each for each in reasons.values()), seed
        total += sum(isinstance(each, nn.BatchNorm1d) for each in model.modules())
        left += len(reasons)
    assert 0.2 < left / total < 0.8
