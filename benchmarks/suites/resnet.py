"""A training step of ResNet-50, at ImageNet's sizes on a GPU. --compile runs it under Inductor."""

from collections.abc import Iterator

import torch
from torch import nn

import bn_ext
from benchmarks.harness.footprint import footprint_of
from benchmarks.harness.settings import Row, Settings
from benchmarks.harness.timing import compete
from benchmarks.harness.training import Task, Trainer, loss_gap
from benchmarks.models.public import PUBLIC_MODELS, SAMPLES, SIDE


def _eager(task: Task) -> dict[str, Trainer]:
    trainers = {
        "stock": Trainer(task.stock(), task),
        "convert": Trainer(bn_ext.convert(task.stock(), fuse_activation=True), task),
        "backend": Trainer(torch.compile(task.stock(), backend="bn_ext"), task),
    }
    loss_gap(trainers["stock"], [trainers["convert"], trainers["backend"]])
    return trainers


def _under_inductor(task: Task) -> dict[str, Trainer]:
    models: dict[str, nn.Module] = {
        "stock": task.stock(),
        "convert": bn_ext.convert(task.stock(), fuse_activation=True),
    }
    trainers = {key: Trainer(torch.compile(each), task) for key, each in models.items()}
    loss_gap(trainers["stock"], others=[trainers["convert"]])
    return trainers


def run(settings: Settings) -> Iterator[Row]:
    samples, side = (SAMPLES, SIDE) if settings.device == "cpu" else (128, 224)
    # Half precision is fastest in NHWC, and is used that way.
    layout = torch.channels_last if settings.dtype.itemsize == 2 else torch.contiguous_format
    for name in settings.networks or ["resnet50"]:
        if name not in PUBLIC_MODELS:
            raise SystemExit(f"this suite takes a public image network, and {name} is none")
        torch.compiler.reset()
        model, (images,) = PUBLIC_MODELS[name](samples, side)
        model.to(memory_format=layout)  # type: ignore[call-overload]
        task = Task(model, [images.contiguous(memory_format=layout)], settings)
        trainers = _under_inductor(task) if settings.compile else _eager(task)
        timings = compete(trainers, settings.device, 8 * settings.seconds)
        row: Row = {
            "name": f"{name}, {'Inductor' if settings.compile else 'eager'}",
            "shape": "x".join(map(str, images.shape)),
            "stock ms": timings.microseconds("stock") / 1000,
            **timings.speeds_beside("stock"),
        }
        stock = footprint_of(trainers.pop("stock"))
        row["stock peak MB"] = stock.peak / 1e6
        for key, trainer in trainers.items():
            row[f"{key} peak / stock"] = footprint_of(trainer).peak / stock.peak
        yield row
