"""What a run is asked to measure."""

import csv
import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# One line of results: a "name", and numbers or text under their column titles. The table
# leaves out "details", and "failure", which is a message that fails the run.
type Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    shape: tuple[int, ...]
    layout: str = "contiguous"
    size_class: str = ""

    @classmethod
    def parse(cls, text: str) -> "Workload":
        """A workload's name, or a shape like 16x256x418. With :transposed it is channels-last."""
        if named := [each for each in WORKLOADS if each.name == text]:
            return named[0]
        shape, _, layout = text.partition(":")
        sizes = tuple(map(int, shape.split("x")))
        if layout not in ("", *LAYOUTS) or not 2 <= len(sizes) <= 5:
            raise ValueError(text)
        return cls(text, sizes, layout or "contiguous")

    def __str__(self) -> str:
        return "x".join(map(str, self.shape)) + f" {self.layout}" * (self.layout != "contiguous")


LAYOUTS = ("contiguous", "transposed", "sliced")

with (Path(__file__).parents[1] / "workloads.csv").open() as _file:
    WORKLOADS = [
        Workload(
            row["name"], tuple(map(int, row["shape"].split("x"))), row["layout"], row["size_class"]
        )
        for row in csv.DictReader(_file)
    ]


@dataclasses.dataclass(frozen=True)
class Settings:
    device: str
    dtype: torch.dtype
    # Where these two are empty, a suite takes its own.
    workloads: list[Workload]
    networks: list[str]
    seconds: float
    compile: bool
    seed: int
    count: int
    elements: tuple[float, float]

    @property
    def parameter_options(self) -> dict[str, Any]:
        """Half input meets float32 parameters, as under autocast."""
        return {"device": self.device, "dtype": torch.promote_types(self.dtype, torch.float32)}

    def random(self, shape: tuple[int, ...], layout: str = "contiguous") -> Tensor:
        values = torch.randn(shape, device=self.device, dtype=self.dtype)
        if layout == "transposed":
            first = 1 if len(shape) > 2 else 0
            return values.movedim(first, -1).contiguous().movedim(-1, first)
        return (
            torch.cat([values, values[:, :3]], 1)[:, : shape[1]] if layout == "sliced" else values
        )
