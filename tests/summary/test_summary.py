import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import bn_ext
from tests.support.norms import OwnArithmetic
from tests.support.parity import assert_identical


def test_each_norm_gets_a_line(capsys):
    model = nn.ModuleDict(
        {
            "block": nn.Sequential(nn.BatchNorm1d(4), nn.SiLU(), nn.BatchNorm1d(4), nn.Tanh()),
            "alone": nn.BatchNorm1d(4),
            "own": bn_ext.BatchNorm1d(4, activation="elu"),
            "odd": OwnArithmetic(4),
        }
    )
    with pytest.warns(UserWarning, match="left 1 of the norms"):
        bn_ext.convert(model, fuse_activation=True)
    model["late"] = nn.BatchNorm1d(4)
    found = bn_ext.summary(model)
    assert [(each.name, each.converted, each.activation) for each in found.norms] == [
        ("block.0", True, "silu"),
        ("block.2", True, None),
        ("alone", True, None),
        ("own", True, "elu"),
        ("odd", False, None),
        ("late", False, None),
    ]
    reasons = {each.name: each.reason for each in found.norms}
    assert "neighbours" in reasons["block.2"] and "no fusing Sequential" in reasons["alone"]
    assert "OwnArithmetic.forward" in reasons["odd"] and "not been called" in reasons["late"]
    printed = capsys.readouterr().out
    assert printed == f"{found}\n" and "4 of 6 norms converted, 2 with an activation" in printed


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
