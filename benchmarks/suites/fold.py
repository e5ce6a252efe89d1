"""Inference after `fold`, beside stock, `convert` and FX's fusion."""

import copy
import functools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse
from tqdm import tqdm

import bn_ext
from benchmarks.harness.operations import check_results
from benchmarks.harness.settings import Row, Settings
from benchmarks.harness.timing import compete
from benchmarks.harness.training import autocast
from benchmarks.models.catalog import MODELS
from benchmarks.models.ceilings import norms_of

_MODELS = ("fastai tabular", "DeepFM tower", "OGB MLP", "small dropout MLP", "resnet18")
_LARGE_BATCH = 4096


@torch.no_grad()
def _compare(name: str, stock: nn.Module, input: Tensor, settings: Settings) -> Row:
    models = {
        "stock": stock,
        "fold": bn_ext.fold(stock, input),
        "convert": bn_ext.convert(copy.deepcopy(stock), fuse_activation=True),
        "FX": fuse(stock),
    }
    work = {key: functools.partial(each, input) for key, each in models.items()}
    with autocast(settings):
        for each in work.values():
            check_results([each()], [stock(input)], settings.dtype)
        timings = compete(work, settings.device, settings.seconds)
    return {
        "name": name,
        "batch": len(input),
        "stock µs": timings.microseconds("stock"),
        **timings.speeds_beside("stock"),
        "norms": len(norms_of(stock)),
        **{f"left by {key}": len(norms_of(models[key])) for key in ("fold", "FX")},
    }


def run(settings: Settings) -> Iterator[Row]:
    options = settings.parameter_options
    for name in tqdm(settings.networks or _MODELS, leave=False):
        stock, (example, *others) = MODELS[name]()
        if others:
            raise SystemExit(f"this suite takes models with one input, and {name} has more")
        samples = _LARGE_BATCH if example.dim() == 2 else len(example)
        batch = torch.randn(samples, *example.shape[1:], **options)
        # A new norm is the identity, and any way to fold that would look right.
        with torch.no_grad():
            stock.to(**options)(3 * batch + 1)
        for input in (batch[:1], batch):
            yield _compare(name, stock.eval(), input, settings)
