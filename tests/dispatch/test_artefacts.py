"""Exported models run in a process that never imports bn_ext."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import bn_ext
from tests.support.parity import randomized, twins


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
model = torch.export.load("export.pt2").module()
torch.testing.assert_close(model(*inputs), output, rtol=1e-4, atol=1e-4)
torch.testing.assert_close(dict(model.state_dict()), dict(state))
"""


@pytest.mark.parametrize("training", [True, False])
def test_artefacts_need_no_bn_ext(path, tmp_path, training):
    model, inputs = randomized(Padded()).to(path.device).train(training), example(path)
    torch.export.save(torch.export.export(copy.deepcopy(model), inputs), tmp_path / "export.pt2")
    inputs = example(path)
    torch.save((inputs, model(*inputs), model.state_dict()), tmp_path / "expected.pt")
    subprocess.run([sys.executable, "-c", LOAD_AND_CHECK], cwd=tmp_path, check=True)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_a_plain_layer_exports_as_stock_does(path, training, strict):
    layers = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(2), nn.BatchNorm1d(4)
    ours, stock = twins(nn.Sequential(*layers).train(training), path)
    bn_ext.convert(ours, fuse_activation=True)
    batch = ({0: torch.export.Dim("batch", min=2, max=1000)},)
    programs = [
        torch.export.export(model, (path.randn(6, 4, 3, 3),), dynamic_shapes=batch, strict=strict)
        for model in (ours, stock)
    ]
    assert str(programs[0].graph) == str(programs[1].graph)


def test_onnx(path, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime", reason="it has no build for every Python")
    model, inputs = randomized(Padded()).to(path.device).eval(), example(path)
    axes = {"x": {0: "samples", 2: "length"}, "lengths": {0: "samples"}}
    file = str(tmp_path / "model.onnx")
    torch.onnx.export(model, inputs, file, input_names=list(axes), dynamo=True, dynamic_shapes=axes)
    inputs = example(path, 5, 12)
    feed = {name: each.cpu().numpy() for name, each in zip(axes, inputs, strict=True)}
    (output,) = onnxruntime.InferenceSession(file).run(None, feed)
    torch.testing.assert_close(torch.from_numpy(output), model(*inputs).cpu(), rtol=1e-4, atol=1e-4)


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
            with pytest.raises((ValueError, RuntimeError), match="lengths must lie between 0 and"):
                run(input, torch.tensor(lengths))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["script", "trace"])
def test_torchscript_raises_until_the_model_is_reverted(best_cpu, way):
    model, input = randomized(nn.Sequential(nn.BatchNorm1d(4), nn.ReLU())).eval(), torch.randn(6, 4)
    tool = torch.jit.script if way == "script" else lambda each: torch.jit.trace(each, input)
    with pytest.raises(RuntimeError, match=r"bn_ext\.revert"):
        tool(bn_ext.convert(model, fuse_activation=True))
    torch.testing.assert_close(tool(bn_ext.revert(model))(input), model(input))
