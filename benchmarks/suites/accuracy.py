"""The largest output error in float32, against float64 arithmetic on the same input."""

from collections.abc import Iterator

import torch
from torch import nn

import bn_ext
from benchmarks.harness.settings import Row, Settings

_INPUTS = {
    "(4096, 400), randn": lambda: torch.randn(4096, 400),
    "(100000, 32), relu(randn)": lambda: torch.randn(100_000, 32).relu(),
    "(1000000, 8), relu(randn)": lambda: torch.randn(1_000_000, 8).relu(),
    "(100000, 32), randn + 1e4": lambda: torch.randn(100_000, 32) + 1e4,
    "(256, 4), every value 100.1": lambda: torch.full((256, 4), 100.1),
    "(16, 4, 100), every value 1e7 + 1": lambda: torch.full((16, 4, 100), 1e7 + 1),
}


def run(settings: Settings) -> Iterator[Row]:
    for name, make in _INPUTS.items():
        input = make().to(settings.device)
        rows = input.double().movedim(1, -1)
        var, mean = torch.var_mean(rows.flatten(0, -2), dim=0, correction=0)
        exact = ((rows - mean) / (var + 1e-5).sqrt()).movedim(-1, 1)
        row = {"name": name}
        for title, kind in (("stock", nn.BatchNorm1d), ("ours", bn_ext.BatchNorm1d)):
            output = kind(input.shape[1], device=settings.device)(input)
            row[title] = f"{(output - exact).abs().max():.1e}"
        yield row
