"""The memory of a training step, from every allocation and release in it."""

from typing import NamedTuple

import torch

from benchmarks.harness.settings import Row
from benchmarks.harness.training import Trainer

_END_OF_FORWARD = "end of forward"


class Footprint(NamedTuple):
    """Bytes, beyond those of the model and its input."""

    held: int  # between forward and backward
    peak: int

    def in_megabytes(self, name: str) -> Row:
        return {f"{name} held MB": self.held / 1e6, f"{name} peak MB": self.peak / 1e6}

    def as_share_of(self, stock: "Footprint", name: str) -> Row:
        return {
            f"{name} held / stock": self.held / stock.held,
            f"{name} peak / stock": self.peak / stock.peak,
        }


def footprint_of(trainer: Trainer) -> Footprint:
    trainer.optimizer.zero_grad()
    with torch.profiler.profile(profile_memory=True) as profile:
        loss = trainer.forward()
        with torch.profiler.record_function(_END_OF_FORWARD):
            pass
        trainer.update(loss)
    events = profile.profiler.kineto_results.events()  # type: ignore[union-attr]
    total = held = peak = 0
    for event in sorted(events, key=lambda each: each.start_ns()):
        if event.name() == _END_OF_FORWARD and event.device_type().name == "CPU":
            held = total
        elif event.name() == "[memory]" and event.device_type().name.lower() in trainer.device:
            total += event.nbytes()
            peak = max(peak, total)
    return Footprint(held, peak)
