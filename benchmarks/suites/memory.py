"""Memory and speed under save_memory, beside checkpointing. --compile adds Inductor's budget."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch._functorch.config
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from tqdm import tqdm

import bn_ext
from benchmarks.harness.footprint import footprint_of
from benchmarks.harness.settings import Row, Settings
from benchmarks.harness.timing import compete
from benchmarks.harness.training import Task, Trainer, loss_gap
from benchmarks.models.catalog import MODELS

_MODELS = (
    "deep MLP",
    "PointNet",
    "resnet18",
    "resnet50",
    "mobilenet_v2",
    "efficientnet_b0",
    "shufflenet_v2_x1_0",
)
# What selective checkpointing keeps. It recomputes the rest, much as save_memory does.
_COSTLY = [getattr(torch.ops.aten, name).default for name in ("convolution", "addmm", "mm")]
# The share of its usual memory that Inductor may hold for backward.
_BUDGET = 0.5


def _checkpointed(module: nn.Module, **options: Any) -> nn.Module:
    """Cuts each outermost sequence of n layers with norms into about sqrt(n) segments."""
    if type(module).forward is not nn.Sequential.forward:
        for child in module.children():
            _checkpointed(child, **options)
    elif any("running_var" in name for name in module.state_dict()):
        layers = list(module.children())
        # A segment must not start with an activation that overwrites its input.
        starts = [0] + [
            index
            for index, layer in enumerate(layers)
            if index and list(layer.parameters()) and not hasattr(layer, "running_var")
        ]
        cuts = [*starts[:: round(math.sqrt(len(starts)))], len(layers)]
        segments = [nn.Sequential(*layers[start:end]) for start, end in itertools.pairwise(cuts)]
        module.forward = functools.partial(  # type: ignore[method-assign]
            functools.reduce,
            lambda x, each: checkpoint(each, x, use_reentrant=False, **options),
            segments,
        )
    return module


def _out_of_place(model: nn.Module) -> nn.Module:
    """Selective checkpointing raises if an activation overwrites a result that it keeps."""
    for module in model.modules():
        if getattr(module, "inplace", False):
            vars(module)["inplace"] = False
    return model


def _peers(task: Task) -> dict[str, Trainer]:
    """PyTorch's own ways to hold less."""
    selection = functools.partial(create_selective_checkpoint_contexts, _COSTLY)
    peers = {
        "checkpoint": Trainer(_checkpointed(task.stock()), task),
        "selective": Trainer(
            _checkpointed(_out_of_place(task.stock()), context_fn=selection), task
        ),
    }
    if task.settings.compile:
        # With stock's random numbers, so that the losses can be compared.
        compiled = torch.compile(task.stock(), options={"fallback_random": True})
        budget = functools.partial(torch._functorch.config.patch, activation_memory_budget=_BUDGET)
        peers["budget"] = Trainer(compiled, task, budget)
    return peers


def run(settings: Settings) -> Iterator[Row]:
    for name in tqdm(settings.networks or _MODELS, leave=False):
        torch.compiler.reset()
        task = Task(*MODELS[name](), settings)
        models: dict[str, Any] = {
            "convert": bn_ext.convert(task.stock(), fuse_activation=True),
            "backend": torch.compile(task.stock(), backend="bn_ext"),
        }
        ours = {key: Trainer(each, task, bn_ext.save_memory) for key, each in models.items()}
        stock, peers = Trainer(task.stock(), task), _peers(task)
        loss_gap(stock, ours.values(), peers.values())
        timings = compete({"stock": stock, **ours, **peers}, settings.device, 4 * settings.seconds)
        footprint = footprint_of(stock)
        row: Row = {"name": name, **footprint.in_megabytes("stock")}
        for key, trainer in (ours | peers).items():
            row |= footprint_of(trainer).as_share_of(footprint, key)
            row[f"{key} x"] = timings.ratio("stock", key)
        yield row
