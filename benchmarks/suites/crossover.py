"""Under Inductor, a step on the kernels beside one on fusible operators, by the norm's size."""

import functools
from collections.abc import Iterator
from unittest import mock

import torch
from torch import nn
from tqdm import tqdm

import bn_ext
from benchmarks.harness.operations import step
from benchmarks.harness.settings import Row, Settings
from benchmarks.harness.timing import compete
from bn_ext._graph import operators

_WIDTH, _ROWS = 64, (256, 1024, 4096, 16384)
_THRESHOLDS = {"kernels": 0, "fusible": 1 << 62}


def _model(settings: Settings) -> nn.Module:
    blocks = ((nn.Linear(_WIDTH, _WIDTH), nn.BatchNorm1d(_WIDTH), nn.ReLU()) for _ in range(3))
    layers = (layer for block in blocks for layer in block)
    return bn_ext.convert(nn.Sequential(*layers)).to(settings.device)


def run(settings: Settings) -> Iterator[Row]:
    for rows in tqdm(_ROWS, leave=False):
        torch.compiler.reset()
        input, gradient = (settings.random((rows, _WIDTH)) for _ in range(2))
        steps = {}
        for name, threshold in _THRESHOLDS.items():
            model = _model(settings)
            # A compiler of its own, and a tag, keep its graph apart in memory and on disk.
            inductor = functools.partial(torch._dynamo.lookup_backend("inductor"))
            compiled = torch.compile(model, backend=inductor, dynamic=False)
            steps[name] = step(compiled, model, [input.requires_grad_()], gradient)
            with (
                mock.patch.object(operators, "KERNEL_ELEMENTS", threshold),
                torch.compiler.config.patch(cache_key_tag=name),  # type: ignore[attr-defined]
                bn_ext.explain() as seen,
            ):
                steps[name]()
            if bool(seen.kernel_calls) != (name == "kernels"):
                raise RuntimeError(f"the contender {name!r} took the other's way")
        timings = compete(steps, settings.device, 4 * settings.seconds)
        yield {
            "name": f"{rows}x{_WIDTH}",
            "fusible µs": timings.microseconds("fusible"),
            "kernels x fusible": timings.ratio("fusible", "kernels"),
        }
