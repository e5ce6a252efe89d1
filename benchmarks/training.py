"""A training step of a whole model, and the check that two models learn alike."""

import copy
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from .networks import NETWORKS
from .settings import Settings

Trainer = Callable[[], Tensor]


def stock_model(name: str, settings: Settings) -> tuple[nn.Module, Tensor, Tensor]:
    """A network, its input, and a target."""
    layers, shape = NETWORKS[name]
    model = nn.Sequential(*layers()).to(**settings.parameter_options)
    input = torch.randn(shape, **settings.parameter_options)
    return model, input, torch.randn_like(copy.deepcopy(model)(input))


def autocast(settings: Settings) -> torch.autocast:
    device = torch.device(settings.device).type
    return torch.autocast(device, settings.dtype, enabled=settings.dtype.itemsize == 2)


def trainer(model: nn.Module, input: Tensor, target: Tensor, settings: Settings) -> Trainer:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train() -> Tensor:
        optimizer.zero_grad()
        with autocast(settings):
            loss = nn.functional.mse_loss(model(input), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return train


def loss_gap(trainers: Iterable[Trainer], settings: Settings) -> str:
    """How far five losses of each stray from those of the first. Raises if that is far."""
    losses = torch.stack([torch.stack([train() for _ in range(5)]) for train in trainers])
    gap = (losses / losses[0] - 1).abs().max().item()
    if not gap < max(1e-2, 8 * torch.finfo(settings.dtype).eps):
        raise RuntimeError(f"the losses differ by {gap:.1e}")
    return f"{gap:.0e}"
