"""The examples show what they claim, and every Python snippet in the docs runs."""

import os
import re
import runpy
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import bn_ext
from tests.support.docs import snippets
from tests.support.parity import assert_identical
from tests.support.ranks import LOOPBACK
from tests.support.targets import on_kernels

ROOT = Path(__file__).parents[2]


def run_example(name):
    with on_kernels():
        return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_textbook():
    found = run_example("textbook.py")
    torch.set_printoptions(profile="default")
    new, trained, layer, affine = (found[name] for name in ("new", "trained", "layer", "affine"))
    assert not new["running_mean"].any() and (new["running_var"] == 1).all()
    for name in ("running_mean", "running_var"):
        assert 0 < (trained[name] - new[name]).abs().max() < 0.25
    assert_identical(dict(layer.named_buffers()), trained)
    assert layer.weight is None and layer.bias is None
    assert type(affine.weight) is type(affine.bias) is nn.Parameter
    assert type(affine.running_mean) is torch.Tensor
    assert ((affine.weight > 0) & (affine.weight < 1)).all() and not affine.bias.any()


def test_digits(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["digits.py", str(tmp_path / "plot.png")])
    without, stock, ours = run_example("digits.py")["curves"].values()
    assert without[-1] > 2 and ours[-1] < 0.2
    assert ours == pytest.approx(stock, rel=0.02)
    assert (tmp_path / "plot.png").stat().st_size > 10_000


def test_tabular(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["tabular.py", str(tmp_path / "plot.png"), "--epochs", "2"])
    train = run_example("tabular.py")["train"]
    assert (tmp_path / "plot.png").stat().st_size > 10_000

    with on_kernels():
        stock, ours = ([train(fused, 25, seed) for seed in range(6)] for fused in (False, True))
    # The masks are the kernels' own, so single runs differ by more than rounding.
    assert ours[0].losses != pytest.approx(stock[0].losses, rel=1e-2)

    def accuracy(results):
        return statistics.mean(each.accuracy for each in results)

    def late_loss(results):
        return statistics.mean(loss for each in results for loss in each.losses[-10:])

    assert accuracy(ours) == pytest.approx(accuracy(stock), abs=0.01) and accuracy(ours) > 0.95
    assert late_loss(ours) == pytest.approx(late_loss(stock), rel=0.15)


def test_small_batches():
    accuracies = run_example("small_batches.py")["accuracies"]
    assert 1 - accuracies["renormalization"] < (1 - accuracies["batch norm"]) * 0.75


def test_conformer():
    found = run_example("conformer.py")
    assert found["without"] > 0.1 and found["with_lengths"] < 1e-5


def test_synchronized():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    printed = subprocess.check_output(
        [*torchrun, *loopback, ROOT / "examples/synchronized.py"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK},
        text=True,
        timeout=120,
    )
    losses, variances = zip(*re.findall(r"loss (\S+), running_var (.*)", printed), strict=True)
    assert len(losses) == 2 and variances[0] == variances[1] and max(map(float, losses)) < 0.2


@pytest.mark.parametrize(
    "page",
    [
        each
        for each in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
        if snippets(each) and each.name != "libraries.md"
    ],
    ids=lambda page: page.name,
)
def test_snippets_in_the_docs(page):
    with bn_ext.explain() as explanation:
        exec("\n".join(snippets(page)), {})
    # One snippet shows a fallback, and the meta device is its way to get one.
    assert explanation.kernel_calls and all("meta" in each for each in explanation.fallbacks)
