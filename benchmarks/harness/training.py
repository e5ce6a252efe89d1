"""A training step of a whole model, and the check that two models learn alike."""

import contextlib
import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.harness.operations import on_kernels
from benchmarks.harness.settings import Settings


def autocast(settings: Settings) -> torch.autocast:
    device = torch.device(settings.device).type
    return torch.autocast(device, settings.dtype, enabled=settings.dtype.itemsize == 2)


class Task:
    """A stock model on the run's device, the arguments of one call, and an output to learn."""

    def __init__(self, model: nn.Module, inputs: Iterable[Tensor], settings: Settings) -> None:
        options = settings.parameter_options
        self.settings, self._model = settings, model.to(**options)
        self.inputs = tuple(
            each.to(**options) if each.is_floating_point() else each.to(settings.device)
            for each in inputs
        )
        with torch.no_grad():
            output = self.stock()(*self.inputs)
        # A target much larger than the output would decide the loss, and hide a wrong result.
        self.target = torch.randn_like(output) * output.std()

    def stock(self) -> nn.Module:
        """A new copy of the model."""
        return copy.deepcopy(self._model)


class Trainer:
    """Each call takes a step of SGD and returns the loss. `around` gives forward a context."""

    def __init__(
        self, model: Any, task: Task, around: Callable[[], Any] = contextlib.nullcontext
    ) -> None:
        self.model, self.task, self.around = model, task, around
        self.device = task.settings.device
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def forward(self) -> Tensor:
        with autocast(self.task.settings), self.around():
            return nn.functional.mse_loss(self.model(*self.task.inputs), self.task.target)

    def update(self, loss: Tensor) -> None:
        loss.backward()
        self.optimizer.step()

    def __call__(self) -> Tensor:
        self.optimizer.zero_grad()
        self.update(loss := self.forward())
        return loss.detach()


def loss_gap(
    stock: Trainer, on_the_kernels: Iterable[Trainer] = (), others: Iterable[Trainer] = ()
) -> str:
    """How far the first three losses of any trainer stray from stock's. Raises if that is far."""
    settings = stock.task.settings

    def losses_of(trainer: Trainer) -> Tensor:
        torch.manual_seed(settings.seed)
        return torch.stack([trainer() for _ in range(3)])

    expected, found = losses_of(stock), list(map(losses_of, others))
    for trainer in on_the_kernels:
        with on_kernels():
            found.append(losses_of(trainer))
    gap = (torch.stack(found) / expected - 1).abs().max().item()
    if not gap < max(1e-2, 8 * torch.finfo(settings.dtype).eps):
        raise RuntimeError(f"the losses differ by {gap:.1e}")
    return f"{gap:.0e}"
