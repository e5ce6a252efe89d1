"""Whole models under torch.compile, stock against converted."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

import bn_ext

from .networks import NETWORKS
from .settings import Row, Settings
from .timing import compete
from .training import autocast, loss_gap, trainer


def run(settings: Settings) -> Iterator[Row]:
    for name in tqdm(settings.networks, leave=False):
        torch.compiler.reset()
        layers, shape = NETWORKS[name]
        stock = nn.Sequential(*layers()).to(**settings.parameter_options)
        input = torch.randn(shape, **settings.parameter_options)
        target = torch.randn_like(copy.deepcopy(stock)(input))
        # The twin shows how far from 1 the noise alone takes a ratio.
        twin, ours = copy.deepcopy(stock), bn_ext.convert(copy.deepcopy(stock))
        models: dict[str, Any] = {
            key: torch.compile(each, fullgraph=True)
            for key, each in (("stock", stock), ("twin", twin), ("ours", ours))
        }
        steps = {key: trainer(each, input, target, settings) for key, each in models.items()}
        with bn_ext.explain() as explanation:
            row = {"name": name, "loss gap": loss_gap(steps.values(), settings)}
        if not explanation.kernel_calls:
            raise RuntimeError("the kernels did not run")
        timings = {"step": compete(steps, settings.device, 10 * settings.seconds)}
        with torch.no_grad(), autocast(settings):
            work = {key: functools.partial(each.eval(), input) for key, each in models.items()}
            timings["inference"] = compete(work, settings.device, 4 * settings.seconds)
        for title, timing in timings.items():
            row[f"stock {title} µs"] = timing.microseconds("stock")
            row[f"{title} x"] = timing.ratio("stock", "ours")
            row[f"{title} twin x"] = timing.ratio("stock", "twin")
        yield row
