"""One training step of a model, and the time and memory that it takes."""

import contextlib
import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bn_ext._torch.copies import contents, copy_of

_SECONDS = 2.0
_FEWEST_TURNS, _MOST_TURNS = 3, 200
_MARK = "bn_ext.summary"

type Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def gpus_of(model: nn.Module) -> set[torch.device]:
    return {each.device for each in (*model.parameters(), *model.buffers()) if each.is_cuda}


@dataclasses.dataclass
class Step:
    """A forward and a backward. Each gets its own copy of the example, which it may overwrite."""

    model: nn.Module
    example: Arguments
    forward: Callable[..., Any] | None = None  # in place of a plain call of the model
    block: Callable[[], Any] = contextlib.nullcontext  # around the forward

    def seconds(self) -> float:
        arguments, gpus = copy_of(self.example), gpus_of(self.model)
        _wait_for(gpus)
        start = time.perf_counter()
        _backward(self._forward(arguments))
        _wait_for(gpus)
        seconds = time.perf_counter() - start
        self.model.zero_grad()
        return seconds

    def run_with_marks(self) -> None:
        """Marks the start, the end of forward and the end for the profiler."""
        arguments = copy_of(self.example)
        _mark()
        output = self._forward(arguments)
        _mark()
        _backward(output)
        _mark()
        self.model.zero_grad()

    def _forward(self, arguments: Arguments) -> Any:
        forward = self.model if self.forward is None else self.forward
        with self.block():
            return forward(*arguments[0], **arguments[1])


def _backward(output: Any) -> None:
    if roots := [each for each in contents(output) if getattr(each, "requires_grad", False)]:
        gradients: list[Tensor] = list(map(torch.ones_like, roots))
        torch.autograd.backward(roots, gradients)


def _wait_for(gpus: set[torch.device]) -> None:
    for gpu in gpus:
        torch.cuda.synchronize(gpu)


def _mark() -> None:
    with torch.profiler.record_function(_MARK):
        pass


def held_and_peak_bytes(steps: list[Step]) -> list[tuple[int, int]]:
    """What each step has allocated at the end of forward, and at most, on the model's devices.

    The allocator's own record counts every tensor, however autograd or a hook keeps it.
    """
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        for step in steps:
            step.run_with_marks()
    events = sorted(profile.kineto_results.events(), key=lambda each: each.start_ns())
    marks = [each.start_ns() for each in events if each.name() == _MARK]
    changes = [
        (each.start_ns(), each.device_type() == torch.autograd.DeviceType.CPU, each.nbytes())
        for each in events
        if each.name() == "[memory]"
    ]
    model, found = steps[0].model, []
    is_on_cpu = all(each.is_cpu for each in (*model.parameters(), *model.buffers()))
    for start, middle, end in zip(marks[::3], marks[1::3], marks[2::3], strict=True):
        own = [(ts, size) for ts, cpu, size in changes if start < ts < end and cpu == is_on_cpu]
        held = sum(size for ts, size in own if ts < middle)
        found.append((held, max(itertools.accumulate((size for _, size in own), initial=0))))
    return found


def median_seconds(steps: list[Step]) -> list[float]:
    """Taking turns spreads a machine's noise over all of the steps."""
    times: list[list[float]] = [[] for _ in steps]
    # Synchronized ranks must all make the same number of steps.
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    end = time.perf_counter() + (0 if is_distributed else _SECONDS)
    for turn in range(_MOST_TURNS):
        if turn >= _FEWEST_TURNS and time.perf_counter() > end:
            break
        for step, own in list(zip(steps, times, strict=True))[:: 1 if turn % 2 else -1]:
            own.append(step.seconds())
    return list(map(statistics.median, times))
