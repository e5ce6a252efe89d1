"""A training step with fused dropout, beside stock, Inductor, and our own without dropout."""

import importlib.util
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

import bn_ext
from benchmarks.harness.footprint import footprint_of
from benchmarks.harness.operations import on_kernels
from benchmarks.harness.settings import Row, Settings
from benchmarks.harness.timing import compete
from benchmarks.harness.training import Task, Trainer, autocast, loss_gap
from benchmarks.models.catalog import MODELS
from benchmarks.models.ceilings import without_dropout
from benchmarks.models.dropout import DROPOUT_MODELS

# The mean square of this many outputs is steady to about 2%.
_SAMPLED_OUTPUTS = 100_000


def _fused(model: nn.Module) -> Any:
    """`convert` fuses within containers. Any other model needs the backend."""
    if isinstance(model, nn.Sequential):
        return bn_ext.convert(model, fuse_activation=True, fuse_dropout=True)
    return torch.compile(model, backend="bn_ext", options={"fuse_dropout": True})


def _mean_square(model: Any, task: Task) -> float:
    calls = math.ceil(_SAMPLED_OUTPUTS / task.target.numel())
    with autocast(task.settings):
        return (
            sum(model(*task.inputs).detach().float().square().mean().item() for _ in range(calls))
            / calls
        )


def check_dropout(ours: Any, stock: nn.Module, task: Task) -> None:
    """Raises unless the kernels drew every mask, and the outputs spread as stock's do.

    The masks differ from stock's, so the outputs themselves cannot be compared.
    """
    with on_kernels():
        ratio = _mean_square(ours, task) / _mean_square(stock, task)
    with torch.profiler.profile() as profile, autocast(task.settings):
        ours(*task.inputs)
    if {"aten::bernoulli_", "aten::native_dropout"} & {
        each.name for each in profile.events() or ()
    }:
        raise RuntimeError("a dropout was not fused")
    if not abs(ratio - 1) < 0.08:
        raise RuntimeError(f"the outputs' mean square is {ratio:.2f} of stock's")


def _compare(name: str, task: Task) -> Row:
    torch.compiler.reset()
    stock, ours = task.stock(), _fused(task.stock())
    check_dropout(ours, stock, task)
    trainers = {
        "stock": Trainer(stock, task),
        "ours": Trainer(ours, task),
        "Inductor": Trainer(torch.compile(task.stock()), task),
        "dropout off": Trainer(_fused(without_dropout(task.stock())), task),
    }
    loss_gap(Trainer(without_dropout(task.stock()), task), [trainers["dropout off"]])
    timings = compete(trainers, task.settings.device, 4 * task.settings.seconds)

    saving = Trainer(ours, task, bn_ext.save_memory)
    saving()
    footprint = footprint_of(trainers["stock"])
    return {
        "name": name,
        "stock ms": timings.microseconds("stock") / 1000,
        "ours x": timings.ratio("stock", "ours"),
        "Inductor x": timings.ratio("stock", "Inductor"),
        "ours x Inductor": timings.ratio("Inductor", "ours"),
        "ours x dropout off": timings.ratio("dropout off", "ours"),
        **footprint.in_megabytes("stock"),
        **footprint_of(trainers["ours"]).as_share_of(footprint, "ours"),
        **footprint_of(saving).as_share_of(footprint, "save_memory"),
    }


def _available_models() -> list[str]:
    if importlib.util.find_spec("torch_geometric"):
        return list(DROPOUT_MODELS)
    print("PyG's models are left out, since torch_geometric is not installed.")
    return [name for name in DROPOUT_MODELS if not name.startswith("PyG")]


def run(settings: Settings) -> Iterator[Row]:
    for name in tqdm(settings.networks or _available_models(), leave=False):
        yield _compare(name, Task(*MODELS[name](), settings))
