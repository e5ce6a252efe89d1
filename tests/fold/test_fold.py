"""What `fold` folds, and what the copy holds."""

import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bn_ext
from bn_ext._spec.activations import ACTIVATIONS
from tests.support.folding import assert_same_output, checked_fold, with_random_statistics

RANKS = {
    1: (nn.Conv1d, nn.ConvTranspose1d, nn.BatchNorm1d),
    2: (nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm2d),
    3: (nn.Conv3d, nn.ConvTranspose3d, nn.BatchNorm3d),
}


def classes(model):
    return [type(each) for each in model.modules() if not any(each.children())]


def mlp():
    """As fastai builds them."""
    return nn.Sequential(
        nn.BatchNorm1d(5),
        nn.Sequential(nn.Linear(5, 8, bias=False), nn.ReLU(True), nn.BatchNorm1d(8), nn.Dropout()),
        nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout()),
        nn.Linear(8, 2),
    )


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", RANKS)
def test_into_the_convolution_before(rank, transposed, groups, bias):
    layer = RANKS[rank][transposed](4, 8, 3, stride=2, padding=1, groups=groups, bias=bias)
    model = nn.Sequential(layer, RANKS[rank][2](8, eps=0.1)).double()
    folded, _ = checked_fold(model, torch.randn(2, 4, *[5] * rank).double(), tolerance=1e-14)
    assert classes(folded) == [type(layer)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"groups": 2, "bias": False},
        {"groups": 4, "stride": 2, "dilation": 2},
        {"padding": "valid"},
        {"padding": "same", "kernel_size": 1},
        *({"padding": 1, "padding_mode": each} for each in ("reflect", "replicate", "circular")),
    ],
    ids=str,
)
@pytest.mark.parametrize("rank", RANKS)
def test_into_the_convolution_after(rank, options):
    layer = RANKS[rank][0](4, 8, **{"kernel_size": 3} | options)
    model = nn.Sequential(RANKS[rank][2](4), nn.Dropout(), layer).double()
    folded, _ = checked_fold(model, torch.randn(2, 4, *[5] * rank).double(), tolerance=1e-14)
    assert classes(folded) == [type(layer)]


@pytest.mark.parametrize(
    "options",
    [None, {}, {"fuse_activation": True}, {"fuse_dropout": True}, {"sync": True}],
    ids=str,
)
def test_an_mlp_keeps_only_the_modules_that_compute(options):
    model = mlp() if options is None else bn_ext.convert(mlp(), **options)
    folded, _ = checked_fold(model, torch.randn(1, 5))
    assert classes(folded) == [nn.Linear, nn.ReLU, nn.Linear, nn.ReLU, nn.Linear]
    assert set(folded.state_dict()) - set(model.state_dict()) == {"1.0.bias"}


def test_norms_in_a_row():
    first, second, third, fourth = (nn.BatchNorm1d(4, affine=bool(i % 2)) for i in range(4))
    model = nn.Sequential(first, second, nn.Linear(4, 4), third, fourth)
    assert classes(checked_fold(model, torch.randn(3, 4))[0]) == [nn.Linear]


def test_norms_on_parts_of_the_input():
    class Tabular(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.linear = nn.Embedding(9, 3), nn.Linear(9, 2)
            self.first, self.second = nn.BatchNorm1d(2), nn.BatchNorm1d(4)

        def forward(self, category, a, b):
            parts = [self.first(a), self.embedding(category), self.second(b)]
            return self.linear(F.dropout(torch.cat(parts, dim=-1), 0.5, self.training))

    inputs = torch.arange(3), torch.randn(3, 2), torch.randn(3, 4)
    assert not checked_fold(Tabular(), *inputs)[1]


def test_a_layer_of_someone_elses_class():
    class Dense(nn.Module):
        """As PyG's Linear, which does not derive from stock's."""

        def __init__(self, bias=(4,)):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4, 4))
            self.bias = None if bias is None else nn.Parameter(torch.randn(bias))

        def forward(self, x):
            return F.linear(x, self.weight, self.bias)

    for bias, left in ((4,), 0), (None, 2), ((1, 4), 2):
        model = nn.Sequential(nn.BatchNorm1d(4), Dense(bias), nn.BatchNorm1d(4))
        assert len(checked_fold(model, torch.randn(3, 4))[1]) == left


def test_a_model_that_does_not_trace():
    class Untraceable(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
            self.unregistered = [self.norm]

        def forward(self, x, *, gain=1):
            while x.abs().max() > 1:
                x = x / 2
            y = self.linear(x.to(self.linear.weight.dtype))
            assert y.dim() == 2 and y.shape[1] == y.size(1) == 4
            return {"output": self.unregistered[0].forward(y.contiguous()) * gain}

    model, x = Untraceable(), torch.randn(3, 4) * 9
    with pytest.raises(torch.fx.proxy.TraceError):
        torch.fx.symbolic_trace(model)
    assert not checked_fold(model, x)[1]
    assert type(bn_ext.fold(model, x=x, gain=2).norm) is nn.Identity


@pytest.mark.parametrize("stays", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_becomes_stocks_module(activation, stays):
    norm = bn_ext.BatchNorm1d(4, activation=activation, negative_slope=0.3, dropout=0.5)
    model = norm if stays else nn.Sequential(nn.Linear(4, 4), norm, nn.Linear(4, 4))
    folded, reasons = checked_fold(model, torch.randn(64, 4) * 5)
    assert len(reasons) == stays and (nn.BatchNorm1d in classes(folded)) == stays
    assert (ACTIVATIONS[activation].module or nn.ReLU) in classes(folded)


@pytest.mark.parametrize(
    "option",
    [{"frozen": True}, {"renorm": (3, 5)}, {"ghost_batch_size": 2}, {"allow_single_element": True}],
    ids=str,
)
def test_options_for_training_are_dropped(option):
    folded, _ = checked_fold(bn_ext.BatchNorm1d(4, **option), torch.randn(8, 4))
    assert type(folded) is nn.BatchNorm1d


def test_channels_last_folds_into_a_linear():
    model = nn.Sequential(nn.Linear(4, 4), bn_ext.BatchNorm1d(4, channel_dim=-1))
    assert classes(checked_fold(model, torch.randn(2, 4, 4))[0]) == [nn.Linear]


def test_subclasses_and_a_declared_frozen_class():
    @bn_ext.declare_frozen
    class Frozen(nn.Module):
        def __init__(self):
            super().__init__()
            for name in ("weight", "bias", "running_mean", "running_var"):
                self.register_buffer(name, torch.ones(4))

        def forward(self, x):
            return (x - self.running_mean) * self.weight / (
                self.running_var + 0.3
            ).sqrt() + self.bias

    class OfStock(nn.BatchNorm1d):
        pass

    class OfOurs(bn_ext.BatchNorm1d):
        pass

    for kind, left in (Frozen, Frozen), (OfStock, OfStock), (OfOurs, nn.BatchNorm1d):
        first, second = (kind() if kind is Frozen else kind(4) for _ in range(2))
        model = nn.Sequential(nn.Linear(4, 4), first, nn.Tanh(), second)
        for each in (model, bn_ext.convert(model)):
            folded, _ = checked_fold(each, torch.randn(3, 4))
            assert classes(folded) == [nn.Linear, nn.Tanh, left]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    model = bn_ext.convert(nn.Sequential(mlp(), nn.Tanh(), nn.BatchNorm1d(2)).to(dtype))
    x, tolerance = torch.randn(9, 5).to(dtype), 4 * torch.finfo(dtype).eps
    folded, reasons = checked_fold(model, x, tolerance=tolerance)
    assert list(reasons) == ["2"]
    assert {each.dtype for each in folded.state_dict().values()} == {dtype, torch.int64}


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_under_the_callers_modes(mode):
    model, x = with_random_statistics(mlp()), torch.randn(9, 5)
    with mode(), warnings.catch_warnings(action="error"):
        folded = bn_ext.fold(model, x.clone())
    assert not any(each.is_inference() for each in folded.parameters())
    assert_same_output(folded, model, x)


def test_a_weight_keeps_its_layout():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4))
    folded, _ = checked_fold(model.to(memory_format=torch.channels_last), torch.randn(2, 4, 5, 5))
    assert folded[0].weight.stride() == model[0].weight.stride()


def test_the_copy_has_not_run():
    class Counting(nn.Sequential):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x.add_(self.calls))

    model, x = Counting(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.zeros(3, 4)
    folded = bn_ext.fold(model, x)
    assert folded.calls == model.calls == 0 and not x.any() and type(folded[1]) is nn.Identity


def test_the_copy_loads_and_exports_without_bn_ext(tmp_path):
    model = nn.Sequential(mlp(), nn.Tanh(), bn_ext.BatchNorm1d(2, activation="elu", frozen=True))
    bn_ext.convert(model, fuse_dropout=True, sync=True)
    x = torch.randn(3, 5)
    folded, reasons = checked_fold(model, x)
    assert list(reasons) == ["2"]
    torch.save((folded, x, model.eval()(x).detach()), tmp_path / "folded.pt")
    program = """
import sys, torch
sys.modules["bn_ext"] = None
folded, x, expected = torch.load("folded.pt", weights_only=False)
torch.testing.assert_close(folded(x), expected)
torch.testing.assert_close(torch.export.export(folded, (x,)).module()(x), expected)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.norm, self.function = bn_ext.BatchNorm1d(4, activation="relu"), function

    def forward(self, x):
        return self.function(self.norm, x)


class OwnForward(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x) - 1


class OursWithOwnForward(bn_ext.BatchNorm1d):
    def forward(self, x):
        return super().forward(x) - 1


def hooked():
    norm = bn_ext.BatchNorm1d(4, activation="relu")
    norm.register_forward_hook(lambda *_: None)
    return norm


def with_closure():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model.forward = lambda x: model[1](model[0](x))
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Sequential(bn_ext.BatchNorm1d(4, channel_dim=-1)), "'0'.*channel_dim=-1"),
        (lambda: bn_ext.BatchNorm1d(4, track_running_stats=False, ghost_batch_size=2), "ghost"),
        (lambda: Calling(lambda norm, x: norm(x, residual=x)), "'norm'.*residual"),
        (lambda: Calling(lambda norm, x: norm(x, x[:, 0] > 0)), "'norm'.*mask"),
        (lambda: Calling(lambda norm, x: norm(x) * norm.num_features), "not give the same output"),
        (lambda: Calling(lambda _, x: bn_ext.batch_norm(x, None, None, training=True)), "itself"),
        (lambda: Calling(lambda *_: None), "returns no tensor"),
        (lambda: bn_ext.convert(OwnForward(4), activation="relu"), "its own forward"),
        (lambda: OursWithOwnForward(4), "derives from a layer of bn_ext"),
        (hooked, "a hook"),
        (with_closure, "the original's tensors"),
        (nn.LazyBatchNorm1d, "run one batch first"),
        (lambda: torch.compile(nn.BatchNorm1d(4), backend="eager"), "torch.compile"),
    ],
)
def test_what_stock_cannot_express_raises(build, message):
    model = build()
    with pytest.raises(ValueError, match=message):
        bn_ext.fold(model, torch.randn(4, 4))
    assert not any(each for name, each in model.named_buffers() if "num_batches" in name)


def test_a_bad_example_raises_the_models_own_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        bn_ext.fold(mlp()[1:], torch.randn(2, 3))
    with pytest.raises(TypeError, match="missing 1 required"):
        bn_ext.fold(mlp())
    with pytest.raises(TypeError, match=r"takes an nn\.Module"):
        bn_ext.fold(torch.relu, torch.randn(2, 3))
