"""A training step of public models: converted, on the backend, and with no norms at all."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

import bn_ext

from .public_models import PUBLIC_MODELS
from .settings import Row, Settings
from .timing import compete
from .training import loss_gap, stock_model, trainer


def _without_norms(model: nn.Module) -> nn.Module:
    """The ceiling for a norm alone. A layer of timm's keeps its activation."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
                setattr(parent, name, getattr(child, "act", nn.Identity()))
    return model


def run(settings: Settings) -> Iterator[Row]:
    # Without norms some models' values shrink to subnormal numbers, which would lower the ceiling.
    torch.set_flush_denormal(True)
    for name in tqdm(settings.networks or PUBLIC_MODELS, leave=False):
        torch.compiler.reset()
        stock, inputs, target = stock_model(name, settings)
        models: dict[str, Any] = {
            "stock": stock,
            "convert": bn_ext.convert(copy.deepcopy(stock), fuse_activation=True),
            "backend": torch.compile(copy.deepcopy(stock), backend="bn_ext"),
        }
        bare = _without_norms(copy.deepcopy(stock))
        work = {key: trainer(each, inputs, target, settings) for key, each in models.items()}
        gap = loss_gap(work.values(), settings)
        work["no norms"] = trainer(bare, inputs, target, settings)
        timings = compete(work, settings.device, 10 * settings.seconds)
        yield {
            "name": name,
            "stock ms": timings.microseconds("stock") / 1000,
            "loss gap": gap,
            **{f"{key} x": timings.ratio("stock", key) for key in work if key != "stock"},
        }
