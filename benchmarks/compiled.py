"""Whole models under torch.compile, stock against converted."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from tqdm import tqdm

import bn_ext

from .networks import NETWORKS
from .settings import Row, Settings
from .timing import compete
from .training import autocast, loss_gap, stock_model, trainer


def run(settings: Settings) -> Iterator[Row]:
    for name in tqdm(settings.networks or NETWORKS, leave=False):
        torch.compiler.reset()
        stock, inputs, target = stock_model(name, settings)
        # The twin shows how far from 1 the noise alone takes a ratio.
        twin, ours = copy.deepcopy(stock), bn_ext.convert(copy.deepcopy(stock))
        models: dict[str, Any] = {
            key: torch.compile(each, fullgraph=True)
            for key, each in (("stock", stock), ("twin", twin), ("ours", ours))
        }
        steps = {key: trainer(each, inputs, target, settings) for key, each in models.items()}
        row: Row = {"name": name, "loss gap": loss_gap(steps.values(), settings)}
        timings = {"step": compete(steps, settings.device, 10 * settings.seconds)}
        with torch.no_grad(), autocast(settings):
            work = {key: functools.partial(each.eval(), *inputs) for key, each in models.items()}
            timings["inference"] = compete(work, settings.device, 4 * settings.seconds)
        for title, timing in timings.items():
            row[f"stock {title} µs"] = timing.microseconds("stock")
            row[f"{title} x"] = timing.ratio("stock", "ours")
            row[f"{title} twin x"] = timing.ratio("stock", "twin")
        yield row
