"""A training step through each way in, against stock's same way."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import bn_ext
from benchmarks.harness.operations import check_layer, step, stock_and_ours
from benchmarks.harness.settings import Row, Settings, Workload
from benchmarks.harness.timing import compete

_CASES = [
    *(
        (way, shape)
        for way in ("batch_norm", "BatchNormFunction", "compiled")
        for shape in ("48x96", "3000x520", "24x192x700")
    ),
    *(
        ("BatchNorm2d", shape + layout)
        for shape in ("8x512x7x7", "32x128x28x28", "32x64x56x56")
        for layout in ("", ":transposed")
    ),
    *(
        ("BatchNorm3d", shape + layout)
        for shape in ("2x256x4x7x7", "4x32x16x56x56")
        for layout in ("", ":transposed")
    ),
]


def _way_in(way: str, layer: nn.Module, ours: bool) -> Callable[[Tensor], Tensor]:
    if way == "compiled":
        return torch.compile(layer, dynamic=False)
    functions = {
        "batch_norm": bn_ext.batch_norm,
        "BatchNormFunction": bn_ext.BatchNormFunction.apply,
    }
    if way not in functions:
        return layer
    state = {
        name: getattr(layer, name) for name in ("running_mean", "running_var", "weight", "bias")
    }
    return functools.partial(functions[way] if ours else F.batch_norm, **state, training=True)  # type: ignore[arg-type]


def run(settings: Settings) -> Iterator[Row]:
    for way, text in tqdm(_CASES, leave=False):
        torch.compiler.reset()
        workload = Workload.parse(text)
        stock, ours = stock_and_ours(workload.shape, settings)
        input, gradient = (settings.random(workload.shape, workload.layout) for _ in range(2))
        check_layer(ours, stock, input.requires_grad_(), gradient)
        work = {
            name: step(_way_in(way, layer, layer is ours), layer, [input], gradient)
            for name, layer in (("stock", stock), ("ours", ours))
        }
        timings = compete(work, settings.device, settings.seconds)
        yield {
            "name": way,
            "shape": str(workload).replace("transposed", "channels_last"),
            "step µs": timings.microseconds("ours"),
            "step x": timings.ratio("stock", "ours"),
        }
