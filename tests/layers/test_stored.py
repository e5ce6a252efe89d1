"""What users stored goes on opening. The files in stored/ are never made again."""

import copy
import io
import pickle
import pickletools
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import bn_ext
from bn_ext._pickles import Placeholder
from bn_ext._spec.call import OPTIONS
from tests.support import norms
from tests.support.parity import assert_identical, randomized
from tests.support.targets import on_kernels


@pytest.mark.parametrize(
    "file", sorted(Path(__file__).parents[1].glob("stored/*.pt")), ids=lambda f: f.name
)
def test_pickles_of_each_release(file, monkeypatch):
    # The home of a user's subclass in 0.2.0.pt.
    monkeypatch.setitem(sys.modules, "tests.test_conversion", norms)
    for entry in torch.load(file, weights_only=False):
        layer = entry["layer"]
        with on_kernels():
            torch.testing.assert_close(layer(entry["input"]), entry["output"])
        if "Lazy" not in entry["class"]:
            assert type(layer).__name__ == entry["class"]
        torch.testing.assert_close(layer.state_dict(), entry["state_after"])
        if isinstance(layer, nn.Sequential):
            assert type(bn_ext.revert(layer)[1]) is nn.LeakyReLU


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))]
)
def test_a_copy_keeps_its_options(path, duplicate):
    layer = bn_ext.BatchNorm1d(4, activation="gelu", ghost_batch_size=5, device=path.device)
    twin, input = duplicate(randomized(layer)), path.randn(20, 4)
    with on_kernels(2):
        assert_identical(twin(input), layer(input))
    assert repr(twin) == repr(layer) and layer.num_batches_tracked == 4


@pytest.mark.parametrize("packages", [(nn, bn_ext), (bn_ext, nn)])
@pytest.mark.parametrize("name", ["BatchNorm1d", "SyncBatchNorm"])
def test_checkpoints_load_both_ways(packages, name):
    source, loader = (getattr(package, name)(4) for package in packages)
    randomized(source).num_batches_tracked += 7
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    loader.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_identical(loader.state_dict(), source.state_dict())


def test_an_old_checkpoint_without_the_counter():
    old = dict(randomized(nn.BatchNorm1d(4)).state_dict())
    del old["num_batches_tracked"]
    layer = bn_ext.BatchNorm1d(4)
    layer.load_state_dict(old)
    assert_identical(dict(layer.state_dict()), old | {"num_batches_tracked": torch.tensor(0)})


def model_with_a_placeholder():
    entry = torch.load(Path(__file__).parents[1] / "stored/0.1.0.pt", weights_only=False)[-1]
    assert type(entry["layer"][1]) is Placeholder
    return entry["layer"], entry["input"], entry["output"]


@pytest.mark.parametrize("migrate", [bn_ext.convert, bn_ext.revert])
def test_a_replaced_activation_goes_back_to_its_place(migrate):
    model, input, output = model_with_a_placeholder()
    migrate(model[:2])
    assert type(model[1]) is nn.LeakyReLU and getattr(model[0], "activation", None) is None
    torch.testing.assert_close(model(input), output)


def test_a_pickle_from_before_an_option_existed_gets_its_default():
    state = bn_ext.BatchNorm1d(4, activation="elu").__getstate__()
    assert state["_bn_ext_options"] == {"activation": "elu"}
    old = {name: value for name, value in state.items() if name != "_bn_ext_options"}
    for stored in (state, old | {"activation": "elu"}):
        layer = bn_ext.BatchNorm1d.__new__(bn_ext.BatchNorm1d)
        layer.__setstate__(stored)
        assert {name: getattr(layer, name) for name in OPTIONS} == OPTIONS | {"activation": "elu"}


def test_new_pickles_name_only_modules_that_stay():
    layers = nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(), norms.Delegating(4), norms.Frozen(4)
    model = bn_ext.convert(nn.Sequential(*layers), fuse_dropout=True, sync=True)
    words = [each for _, each, _ in pickletools.genops(pickle.dumps(model)) if type(each) is str]
    assert {each for each in words if each.startswith("bn_ext")} == {"bn_ext._pickles"}
    assert b"bn_ext.layers" in pickle.dumps(bn_ext.BatchNorm1d(4))
