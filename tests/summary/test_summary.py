import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import bn_ext
from bn_ext._summary import step, text
from tests.support.norms import OwnArithmetic
from tests.support.parity import assert_identical


@pytest.fixture(autouse=True)
def few_turns(monkeypatch):
    monkeypatch.setattr(step, "_SECONDS", 0)


def mlp(*after_norm, depth=4):
    layers = nn.Linear(32, 32), nn.BatchNorm1d(32), *after_norm
    return nn.Sequential(*(copy.deepcopy(each) for _ in range(depth) for each in layers))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(32)

    def forward(self, x):
        return nn.functional.silu(self.norm(x) + x)


def test_each_norm_gets_a_line(capsys):
    model = nn.ModuleDict(
        {
            "block": nn.Sequential(nn.BatchNorm1d(4), nn.SiLU(), nn.BatchNorm1d(4), nn.Tanh()),
            "alone": nn.BatchNorm1d(4),
            "own": bn_ext.BatchNorm1d(4, activation="elu"),
            "odd": OwnArithmetic(4),
            "patched": nn.BatchNorm1d(4),
        }
    )
    model["patched"].forward = torch.relu
    with pytest.warns(UserWarning, match="left 1 of the norms"):
        bn_ext.convert(model, fuse_activation=True)
    model["late"] = nn.BatchNorm1d(4)
    found = bn_ext.summary(model)
    assert [(each.name, each.converted, each.activation) for each in found.norms] == [
        ("block.0", True, "silu"),
        ("block.2", True, None),
        ("alone", True, None),
        ("own", True, "elu"),
        ("odd", True, None),
        ("patched", False, None),
        ("late", False, None),
    ]
    reasons = {each.name: each.reason for each in found.norms}
    assert "neighbours" in reasons["block.2"] and "no fusing Sequential" in reasons["alone"]
    assert "only if it calls super().forward" in reasons["odd"]
    assert "replaced on the instance" in reasons["patched"] and "not been called" in reasons["late"]
    printed = capsys.readouterr().out
    assert printed == f"{found}\n" and "5 of 7 norms converted, 2 with an activation" in printed


@pytest.mark.parametrize("converted", [True, False])
def test_a_trial_leaves_everything_as_it_was(converted):
    model = nn.Sequential(
        nn.ReLU(True), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.SiLU(), nn.Dropout()
    )
    prune.l1_unstructured(model[1], "weight", 0.5)
    if converted:
        bn_ext.convert(model, fuse_activation=True)
    input = torch.randn(1000, 8, requires_grad=True)
    model(input.detach().clone()).sum().backward()

    def state():
        gradients = [each.grad for each in model.parameters()]
        return copy.deepcopy([model.state_dict(), gradients, input.detach(), torch.get_rng_state()])

    before, classes = state(), list(map(type, model.modules()))
    trial = bn_ext.summary(model, input).trial
    assert_identical(state(), before)
    assert input.grad is None and list(map(type, model.modules())) == classes
    assert trial.seconds > 0 and trial.stock_seconds > 0 and "times as fast as stock" in str(trial)
    # Stock keeps the norm's output for the SiLU.
    assert trial.stock_kept_bytes - trial.kept_bytes == pytest.approx(input.nbytes, rel=0.01)
    assert trial.is_of_converted_copy != converted


def test_a_model_that_stock_cannot_express():
    trial = bn_ext.summary(bn_ext.BatchNorm1d(8, channel_dim=-1), torch.randn(4, 5, 8)).trial
    assert trial.stock_seconds is None and "Stock cannot express" in str(trial)


def test_fuse_activation_is_advised_only_where_it_would_fuse():
    model = bn_ext.convert(
        nn.Sequential(mlp(nn.ReLU(), depth=1), mlp(nn.Tanh(), depth=1), Residual())
    )
    advised = ["fuse_activation" in each.reason for each in bn_ext.summary(model).norms]
    assert advised == [True, False, False]
    assert "fuse_activation" not in str(bn_ext.summary(bn_ext.convert(model, fuse_activation=True)))


def test_the_example_shows_whether_an_own_forward_reaches_the_kernels():
    class CallsSuper(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x) * 2

    model = bn_ext.convert(nn.Sequential(OwnArithmetic(4), CallsSuper(4), nn.Linear(4, 4)))
    model[2].unused = bn_ext.convert(CallsSuper(4))
    assert [each.reached for each in bn_ext.summary(model).norms] == [None] * 3
    found = bn_ext.summary(model, torch.randn(8, 4))
    assert [each.reached for each in found.norms] == [False, True, None]
    assert "did not reach" in found.norms[0].reason
    assert "1 of those converted did not reach the kernels" in str(found)


def test_memory_is_that_of_the_tensors():
    input = torch.randn(4096, 32)
    ways = bn_ext.summary(mlp(nn.ReLU()), input).trial.ways
    assert list(ways) == ["stock", "convert(fuse_activation=True)", "  with save_memory()"]
    # Each block holds the norm's input and the ReLU's output. With save_memory only the first is
    # left, and the model's output.
    held = [each.held_bytes / input.nbytes for each in ways.values()]
    assert held == pytest.approx([8, 8, 5], abs=0.02)
    stock, _, saving = ways.values()
    assert saving.held_bytes + input.nbytes < saving.peak_bytes < stock.peak_bytes


def test_fused_dropout_is_tried_only_where_it_would_change_something():
    def ways(model):
        return list(bn_ext.summary(model, torch.randn(8, 32)).trial.ways)[1:-1]

    model = mlp(nn.ReLU(), nn.Dropout(), depth=1)
    assert ways(model) == ["convert(fuse_activation=True)", "convert(fuse_dropout=True)"]
    assert ways(model.eval()) == ["convert(fuse_activation=True)"]
    bn_ext.convert(model.train(), fuse_activation=True)
    assert ways(model) == ["as it is", "convert(fuse_dropout=True)"]
    assert ways(bn_ext.convert(model, fuse_dropout=True)) == ["as it is"]
    assert "relu and dropout" in str(bn_ext.summary(model))


def test_the_backend_is_tried_where_no_container_fuses(fresh_compiler):
    model, input = nn.Sequential(nn.Linear(32, 32), Residual()), torch.randn(512, 32)
    # No summary may use up a graph that another, or the user's own compiled call, will need.
    with torch._dynamo.config.patch(recompile_limit=1):
        for rows in (512, 256):
            trial = bn_ext.summary(model, input[:rows]).trial
            assert 'backend="bn_ext"' in trial.ways and not trial.notes
        with bn_ext.explain() as explanation:
            torch.compile(model, backend="bn_ext")(input)
    assert explanation.kernel_calls == 1


def test_a_model_that_breaks_the_graph():
    class Branching(Residual):
        def forward(self, x):
            return self.norm(x if x.sum() > 0 else -x)

    trial = bn_ext.summary(Branching(), torch.randn(8, 32)).trial
    assert len(trial.ways) == 3 and "The backend is left out" in str(trial)


@pytest.mark.parametrize("converted", [True, False])
def test_a_lazy_model(converted):
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.ReLU())
    if converted:
        bn_ext.convert(model, fuse_activation=True)
    found = bn_ext.summary(model, input=torch.randn(16, 4))
    assert found.trial.stock_kept_bytes > 0 and found.trial.kept_bytes > 0
    assert model[0].has_uninitialized_params() and model[1].has_uninitialized_params()
    assert ("lazy" in found.norms[0].reason) == converted


def test_units():
    durations = map(text.duration, (2.5e-5, 0.0123456, 0.99999, 1.73, 4000))
    assert list(durations) == ["25 us", "12.3 ms", "1 s", "1.73 s", "4000 s"]
    sizes = map(text.size, (0, 999, 37_700_000, 999_900_000, 1_730_000_000))
    assert list(sizes) == ["0 B", "999 B", "37.7 MB", "1 GB", "1.73 GB"]
