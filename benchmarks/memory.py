"""The memory and time of a training step under save_memory, beside stock and checkpointing."""

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

import bn_ext

from .settings import Row, Settings
from .timing import compete
from .training import Trainer, loss_gap, stock_model, trainer

_MODELS = (
    *("deep MLP", "PointNet", "vgg11_bn", "resnet18", "resnet50", "mobilenet_v2"),
    *("efficientnet_b0", "densenet121", "regnety_004", "mobilenet_v3_large", "shufflenet_v2_x1_0"),
)
_END_OF_FORWARD = "end of forward"


def _checkpointed(module: nn.Module) -> nn.Module:
    """Cuts each outermost sequence of n layers with norms into about sqrt(n) segments."""
    if type(module).forward is not nn.Sequential.forward:
        for child in module.children():
            _checkpointed(child)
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
            functools.reduce, lambda x, each: checkpoint(each, x, use_reentrant=False), segments
        )
    return module


def _marked(around: Callable[[], Any]) -> Callable[[], Any]:
    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with around():
            yield
        with torch.profiler.record_function(_END_OF_FORWARD):
            pass

    return context


def _held_and_peak(model: nn.Module, train: Trainer, device: str) -> tuple[int, int]:
    """From every allocation and release of one step, counted from the model without gradients."""
    model.zero_grad()
    with torch.profiler.profile(profile_memory=True) as profile:
        train()
    events = profile.profiler.kineto_results.events()  # type: ignore[union-attr]
    total = held = peak = 0
    for event in sorted(events, key=lambda each: each.start_ns()):
        if event.name() == _END_OF_FORWARD:
            held = total
        elif event.name() == "[memory]" and event.device_type().name.lower() in device:
            total += event.nbytes()
            peak = max(peak, total)
    return held, peak


def run(settings: Settings) -> Iterator[Row]:
    for name in tqdm(settings.networks or _MODELS, leave=False):
        torch.compiler.reset()
        stock, inputs, target = stock_model(name, settings)
        contenders: dict[str, tuple[Any, Any]] = {
            "stock": (stock, contextlib.nullcontext),
            "ours": (
                bn_ext.convert(copy.deepcopy(stock), fuse_activation=True),
                bn_ext.save_memory,
            ),
            "backend": (torch.compile(copy.deepcopy(stock), backend="bn_ext"), bn_ext.save_memory),
            "checkpoint": (_checkpointed(copy.deepcopy(stock)), contextlib.nullcontext),
        }
        work = {
            key: trainer(model, inputs, target, settings, _marked(around))
            for key, (model, around) in contenders.items()
        }
        loss_gap(work.values(), settings)
        sizes = {
            key: _held_and_peak(contenders[key][0], work[key], settings.device) for key in work
        }
        held, peak = sizes.pop("stock")
        row: Row = {"name": name, "stock held MB": held / 1e6, "stock peak MB": peak / 1e6}
        timings = (
            compete(work, settings.device, 10 * settings.seconds) if settings.seconds else None
        )
        for key, own in sizes.items():
            row |= {f"{key} held / stock": own[0] / held, f"{key} peak / stock": own[1] / peak}
            row |= {f"{key} x": timings.ratio("stock", key)} if timings else {}
        yield row
