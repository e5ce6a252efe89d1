"""A training step of whole models, stock against converted."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

import bn_ext

from .settings import Row, Settings
from .timing import Work, compete


def _recommender() -> list[nn.Module]:
    """The deep half of DeepFM on Criteo: 39 fields of 16 features."""
    layers: list[nn.Module] = []
    for width in (39 * 16, 400, 400):
        layers += [nn.Linear(width, 400), nn.BatchNorm1d(400), nn.ReLU()]
    return [*layers, nn.Linear(400, 1)]


def _pointnet() -> list[nn.Module]:
    """The classifier without its alignment networks."""
    layers: list[nn.Module] = []
    for before, after in ((3, 64), (64, 128), (128, 1024)):
        layers += [nn.Conv1d(before, after, 1), nn.BatchNorm1d(after), nn.ReLU()]
    layers += [nn.AdaptiveMaxPool1d(1), nn.Flatten()]
    for before, after in ((1024, 512), (512, 256)):
        layers += [nn.Linear(before, after), nn.BatchNorm1d(after), nn.ReLU()]
    return [*layers, nn.Linear(256, 40)]


def _conformer() -> list[nn.Module]:
    """Four convolution modules."""
    layers: list[nn.Module] = []
    for _ in range(4):
        layers += [
            nn.Conv1d(256, 512, 1),
            nn.GLU(1),
            nn.Conv1d(256, 256, 15, padding=7, groups=256),
        ]
        layers += [nn.BatchNorm1d(256), nn.SiLU(), nn.Conv1d(256, 256, 1)]
    return layers


_MODELS: dict[str, tuple[Callable[[], list[nn.Module]], tuple[int, ...]]] = {
    "recommender MLP": (_recommender, (4096, 39 * 16)),
    "PointNet": (_pointnet, (16, 3, 1024)),
    "Conformer convolutions": (_conformer, (16, 256, 418)),
}


def _trainer(
    model: nn.Module, run: Any, input: Tensor, target: Tensor, settings: Settings
) -> Callable[[], Tensor]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(
            input.device.type, settings.dtype, enabled=settings.dtype.itemsize == 2
        ):
            loss = nn.functional.mse_loss(run(input), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return train


def _batch_norm_share(train: Work, on_gpu: bool) -> float:
    with torch.profiler.profile() as profile:
        for _ in range(3):
            train()
    times = {
        each.key: each.self_device_time_total if on_gpu else each.self_cpu_time_total
        for each in profile.key_averages()
        if each.device_type == torch.autograd.DeviceType.CPU
    }
    return sum(time for name, time in times.items() if "batch_norm" in name) / sum(times.values())


def run(settings: Settings) -> Iterator[Row]:
    for name, (layers, shape) in tqdm(_MODELS.items(), leave=False):
        torch.compiler.reset()
        stock = nn.Sequential(*layers()).to(**settings.parameter_options)
        input = torch.randn(shape, **settings.parameter_options)
        models = {
            "stock": stock,
            "converted": bn_ext.convert(copy.deepcopy(stock)),
            "fused": bn_ext.convert(copy.deepcopy(stock), fuse_activation=True),
        }
        target = torch.randn_like(copy.deepcopy(stock)(input))
        work = {key: _trainer(each, each, input, target, settings) for key, each in models.items()}
        losses = torch.stack([torch.stack([train() for _ in range(5)]) for train in work.values()])
        gap = (losses / losses[0] - 1).abs().max().item()
        if not gap < max(1e-2, 8 * torch.finfo(settings.dtype).eps):
            raise RuntimeError(f"the losses of {name} differ by {gap:.1e}")
        for key, each in models.items() if settings.compile else ():
            work[f"compiled {key}"] = _trainer(each, torch.compile(each), input, target, settings)
        timings = compete(work, settings.device, 10 * settings.seconds)
        row = {
            "name": name,
            "stock ms": timings.microseconds("stock") / 1000,
            "batch norm %": 100 * _batch_norm_share(work["stock"], input.is_cuda),
            "loss gap": f"{gap:.0e}",
        }
        for prefix in ("", "compiled ") if settings.compile else ("",):
            for key in ("converted", "fused"):
                row[f"{prefix}{key} x"] = timings.ratio(f"{prefix}stock", prefix + key)
        yield row
