"""A training step of a whole model, and the check that two models learn alike."""

import contextlib
import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

import bn_ext

from .networks import NETWORKS
from .public_models import PUBLIC_MODELS, SAMPLES, SIDE
from .settings import Settings

Trainer = Callable[[], Tensor]
Inputs = tuple[Tensor, ...]


def stock_model(name: str, settings: Settings) -> tuple[nn.Module, Inputs, Tensor]:
    """A model, its arguments, and a target."""
    model: nn.Module
    if name in NETWORKS:
        layers, shape = NETWORKS[name]
        model, inputs = nn.Sequential(*layers()), (torch.randn(shape),)
    else:
        model, inputs = PUBLIC_MODELS[name](SAMPLES, SIDE)  # type: ignore[assignment]
    options = settings.parameter_options
    placed = tuple(
        each.to(**options) if each.is_floating_point() else each.to(settings.device)
        for each in inputs
    )
    with torch.no_grad():
        return model.to(**options), placed, torch.randn_like(copy.deepcopy(model)(*placed))


def autocast(settings: Settings) -> torch.autocast:
    device = torch.device(settings.device).type
    return torch.autocast(device, settings.dtype, enabled=settings.dtype.itemsize == 2)


def trainer(
    model: Any,
    inputs: Inputs,
    target: Tensor,
    settings: Settings,
    around: Callable[[], Any] = contextlib.nullcontext,
) -> Trainer:
    """`around` gives a context for the forward."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def train() -> Tensor:
        optimizer.zero_grad()
        with autocast(settings), around():
            loss = nn.functional.mse_loss(model(*inputs), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return train


def loss_gap(trainers: Iterable[Trainer], settings: Settings) -> str:
    """How far three losses of each stray from those of the first. Raises if that is far."""

    def losses_of(train: Trainer) -> Tensor:
        torch.manual_seed(settings.seed)
        return torch.stack([train() for _ in range(3)])

    with bn_ext.explain() as explanation:
        losses = torch.stack(list(map(losses_of, trainers)))
    if explanation.fallbacks or not explanation.kernel_calls:
        raise RuntimeError(f"the kernels did not run: {explanation.fallbacks}")
    gap = (losses / losses[0] - 1).abs().max().item()
    if not gap < max(1e-2, 8 * torch.finfo(settings.dtype).eps):
        raise RuntimeError(f"the losses differ by {gap:.1e}")
    return f"{gap:.0e}"
