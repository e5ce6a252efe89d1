"""What one small layer costs in a chain of 20, beside stock and beside the floor."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

import bn_ext
from benchmarks.harness.operations import check, step, stock_and_ours
from benchmarks.harness.settings import Row, Settings
from benchmarks.harness.timing import compete

_LAYERS = 20
# A name, the input's shape, the layer's options, and the keyword argument of the call.
_CASES: list[tuple[str, tuple[int, ...], dict[str, Any], str | None]] = [
    ("1d", (20, 16), {}, None),
    ("2d", (5, 16, 2, 2), {}, None),
    ("3d", (5, 16, 1, 2, 2), {}, None),
    ("relu", (20, 16), {"activation": "relu"}, None),
    ("silu", (20, 16), {"activation": "silu"}, None),
    ("residual", (20, 16), {}, "residual"),
    ("mask", (20, 16), {}, "mask"),
    ("lengths", (4, 16, 5), {}, "lengths"),
    ("channel_dim=-1", (4, 16, 16), {"channel_dim": -1}, None),
    ("ghost batches", (20, 16), {"ghost_batch_size": 10}, None),
    ("allow_single_element", (20, 16), {"allow_single_element": True}, None),
    ("renorm", (20, 16), {"renorm": (1, 0)}, None),
    ("frozen", (20, 16), {"frozen": True}, None),
]


class _OnlyAllocates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(input, weight)
        return torch.empty_like(input)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        input, weight = ctx.saved_tensors
        return torch.empty_like(input), torch.empty_like(weight), torch.empty_like(weight)


class _WithResidual(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        ctx.save_for_backward(input, weight)
        return torch.empty_like(input)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        input, weight = ctx.saved_tensors
        return torch.empty_like(input), torch.empty_like(weight), torch.empty_like(weight), gradient


# The `apply` that is written in C. `Function.apply` wraps it in Python that a layer can skip.
_apply, _apply_with_residual = (
    super(torch.autograd.Function, each).apply  # type: ignore[misc]
    for each in (_OnlyAllocates, _WithResidual)
)


class _Floor(nn.Module):
    """The least that any layer with a Python `autograd.Function` does: it computes nothing."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.ones(channels)) for _ in range(2))

    def forward(
        self, input: Tensor, residual: Tensor | None = None, mask: Any = None, lengths: Any = None
    ) -> Tensor:
        if not self.training:
            return torch.empty_like(input)
        parameters = self._parameters
        if residual is None:
            return _apply(input, parameters["weight"], parameters["bias"])
        return _apply_with_residual(input, parameters["weight"], parameters["bias"], residual)


def _in_turn(layers: list[nn.Module], extras: dict[str, Tensor], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x, **extras)
    return x


def run(settings: Settings) -> Iterator[Row]:
    for name, shape, options, keyword in tqdm(_CASES, leave=False):
        input, gradient = settings.random(shape).requires_grad_(), settings.random(shape)
        given = {
            "residual": input,
            "mask": torch.arange(shape[0], device=input.device) > 2,
            "lengths": torch.arange(shape[0], device=input.device) + 2,
        }
        extras = {keyword: given[keyword]} if keyword else {}
        stock, ours = zip(*(stock_and_ours(shape, settings) for _ in range(_LAYERS)), strict=True)
        floor = [_Floor(shape[1]).to(**settings.parameter_options) for _ in range(_LAYERS)]
        chains = {
            "stock": (nn.ModuleList(stock), {}),
            "ours": (bn_ext.convert(nn.ModuleList(ours), **options), extras),
            "floor": (nn.ModuleList(floor), extras),
        }
        runs = {
            key: functools.partial(_in_turn, list(each), own) for key, (each, own) in chains.items()
        }
        steps = {key: step(runs[key], chains[key][0], [input], gradient) for key in chains}
        # Stock has no extras, so there the check is only that the kernels ran.
        exact = runs["ours" if options or extras else "stock"]
        check(lambda: [runs["ours"](input)], lambda: [exact(input)], settings.dtype)  # noqa: B023

        timings = {"step": compete(steps, settings.device, 2 * settings.seconds)}
        for layers, _ in chains.values():
            layers.eval()
        with torch.no_grad():
            work = {key: functools.partial(each, input) for key, each in runs.items()}
            timings["evaluation"] = compete(work, settings.device, settings.seconds)
        row: Row = {"name": name, "shape": "x".join(map(str, shape))}
        for title, timing in timings.items():
            row[f"{title} µs"] = timing.microseconds("ours") / _LAYERS
            row[f"{title} / floor"] = timing.ratio("ours", "floor")
            row[f"{title} x"] = timing.ratio("stock", "ours")
        yield row
