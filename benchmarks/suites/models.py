"""A training step of image networks: converted, on the backend, and with no norms at all."""

from collections.abc import Iterator

import torch
from torch import nn
from tqdm import tqdm

import bn_ext
from benchmarks.harness.settings import Row, Settings
from benchmarks.harness.timing import compete
from benchmarks.harness.training import Task, Trainer, loss_gap
from benchmarks.models.catalog import MODELS
from benchmarks.models.ceilings import without_norms

_MODELS = ("resnet18", "resnet50", "densenet121", "regnety_004", "mobilenet_v2", "efficientnet_b0")


def compare(name: str, task: Task, for_backend: nn.Module) -> tuple[Row, dict[str, Trainer]]:
    """The speeds of one model, and the trainer of each contender."""
    # Without norms some models' values shrink to subnormal numbers, which would lower the ceiling.
    torch.set_flush_denormal(True)
    torch.compiler.reset()
    ours = {
        "convert": Trainer(bn_ext.convert(task.stock(), fuse_activation=True), task),
        "backend": Trainer(torch.compile(for_backend, backend="bn_ext"), task),
    }
    stock = Trainer(task.stock(), task)
    gap = loss_gap(stock, ours.values())
    trainers = {"stock": stock, **ours, "no norms": Trainer(without_norms(task.stock()), task)}
    timings = compete(trainers, task.settings.device, 8 * task.settings.seconds)
    row = {"name": name, "stock ms": timings.microseconds("stock") / 1000, "loss gap": gap}
    return row | timings.speeds_beside("stock"), trainers


def run(settings: Settings) -> Iterator[Row]:
    for name in tqdm(settings.networks or _MODELS, leave=False):
        task = Task(*MODELS[name](), settings)
        yield compare(name, task, for_backend=task.stock())[0]
