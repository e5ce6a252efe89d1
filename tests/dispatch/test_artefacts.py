"""Exported, scripted and traced models run in a process that never imports bn_ext."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import bn_ext
from tests.support.parity import assert_same_state, randomized, twins

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.*:DeprecationWarning", "ignore::FutureWarning"
)


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = bn_ext.BatchNorm1d(4)
        self.masked = bn_ext.BatchNorm1d(4, activation="gelu", momentum=None)
        self.last = bn_ext.BatchNorm1d(4, channel_dim=-1, ghost_batch_size=3, activation="relu")

    def forward(self, x, lengths):
        x = self.masked(self.plain(x), lengths=lengths, residual=x)
        return self.last(
            x.transpose(1, 2), mask=torch.arange(x.shape[2]).to(lengths) < lengths[:, None]
        )


def example(path, samples=6, length=9):
    return path.randn(samples, 4, length), torch.randint(3, length, (samples,), device=path.device)


LOAD_AND_CHECK = """
import sys, torch
sys.modules["bn_ext"] = None
inputs, output, state = torch.load("expected.pt")
for model in (torch.export.load("export.pt2").module(), *map(torch.jit.load, ("script", "trace"))):
    torch.testing.assert_close(model(*inputs), output, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(dict(model.state_dict()), dict(state))
"""


@pytest.mark.parametrize("training", [True, False])
def test_artefacts_need_no_bn_ext(path, tmp_path, training):
    model, inputs = randomized(Padded()).to(path.device).train(training), example(path)
    torch.export.save(torch.export.export(copy.deepcopy(model), inputs), tmp_path / "export.pt2")
    torch.jit.script(copy.deepcopy(model)).save(str(tmp_path / "script"))
    traced = torch.jit.trace(copy.deepcopy(model), inputs, check_trace=False)
    traced.load_state_dict(model.state_dict())
    traced.save(str(tmp_path / "trace"))
    inputs = example(path)
    torch.save((inputs, model(*inputs), model.state_dict()), tmp_path / "expected.pt")
    subprocess.run([sys.executable, "-c", LOAD_AND_CHECK], cwd=tmp_path, check=True)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_a_plain_layer_exports_as_stock_does(path, training, strict):
    ours, stock = twins(nn.Sequential(nn.BatchNorm1d(4)).train(training), path)
    batch = ({0: torch.export.Dim("batch", min=2, max=1000)},)
    programs = [
        torch.export.export(model, (path.randn(6, 4),), dynamic_shapes=batch, strict=strict)
        for model in (ours, stock)
    ]
    found = [[n.target for n in each.graph.nodes if n.op == "call_function"] for each in programs]
    assert found[0] == found[1]


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(path, tmp_path, dynamo):
    onnxruntime = pytest.importorskip("onnxruntime", reason="the GPU check travels without it")
    model, inputs = randomized(Padded()).to(path.device).eval(), example(path)
    axes = {"x": {0: "samples", 2: "length"}, "lengths": {0: "samples"}}
    dynamic = {"dynamic_shapes" if dynamo else "dynamic_axes": axes}
    file = str(tmp_path / "model.onnx")
    torch.onnx.export(model, inputs, file, input_names=list(axes), dynamo=dynamo, **dynamic)
    inputs = example(path, 5, 12)
    feed = {name: each.cpu().numpy() for name, each in zip(axes, inputs, strict=True)}
    (output,) = onnxruntime.InferenceSession(file).run(None, feed)
    torch.testing.assert_close(torch.from_numpy(output), model(*inputs).cpu(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("stock", "shape"),
    [
        (nn.BatchNorm1d(4, momentum=None), (6, 4)),
        (nn.BatchNorm2d(4, affine=False), (6, 4, 2, 3)),
        (nn.BatchNorm3d(4, track_running_stats=False), (6, 4, 2, 3, 2)),
    ],
    ids=str,
)
def test_a_scripted_layer_switches_modes(path, stock, shape):
    ours, stock = twins(copy.deepcopy(stock), path)
    scripted = torch.jit.script(ours)
    for training in (True, True, False):
        input = path.randn(shape)
        torch.testing.assert_close(scripted.train(training)(input), stock.train(training)(input))
    assert_same_state(scripted, stock)


def test_a_frozen_script_is_as_small_as_stocks():
    layers = [
        layer for _ in range(3) for layer in (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
    ]
    ours, stock = twins(nn.Sequential(nn.BatchNorm2d(4), *layers).eval(), torch.empty(0))
    found = [
        [node.kind() for node in torch.jit.freeze(torch.jit.script(each)).graph.nodes()]
        for each in (bn_ext.convert(ours, fuse_activation=True), stock)
    ]
    operators = [[kind for kind in kinds if kind != "prim::Constant"] for kinds in found]
    assert operators[0] == operators[1] and operators[0].count("aten::batch_norm") == 1


class Flattening(nn.Sequential):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).view(len(x), -1)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("way", ["compile", "export", "strict export"])
def test_the_output_of_a_transposed_input_can_be_viewed(fresh_compiler, way, training):
    ours, stock = twins(
        Flattening(nn.BatchNorm1d(4)).train(training), input := torch.randn(3, 5, 4)
    )
    with torch.no_grad():
        if way == "compile":
            run = torch.compile(ours, fullgraph=True)
        else:
            run = torch.export.export(ours, (input,), strict=way != "export").module()
        torch.testing.assert_close(run(input), stock(input))


class WithLengths(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = bn_ext.BatchNorm1d(4)

    def forward(self, x, lengths):
        return self.norm(x, lengths=lengths)


WAYS = {
    "compile": lambda model, _: torch.compile(model, fullgraph=True),
    "script": lambda model, _: torch.jit.script(model),
    "trace": torch.jit.trace,
    "export": lambda model, inputs: torch.export.export(model, inputs).module(),
    "grad": lambda model, _: torch.func.grad(lambda *inputs: model(*inputs).sum()),
    "vmap": lambda model, _: lambda x, lengths: torch.vmap(model)(x[None], lengths[None]),
}


@pytest.mark.parametrize("way", WAYS)
def test_lengths_out_of_range_raise_on_every_route(fresh_compiler, way):
    input = torch.randn(2, 4, 5)
    with torch.no_grad():
        run = WAYS[way](WithLengths().eval(), (input, torch.tensor([5, 0])))
        run(input, torch.tensor([5, 0]))
        for lengths in ([6, 2], [2, -1]):
            errors = ValueError, RuntimeError, torch.jit.Error
            message = "out of" if way == "trace" else "lengths must lie between 0 and"
            with pytest.raises(errors, match=message):
                run(input, torch.tensor(lengths))
