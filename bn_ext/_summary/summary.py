"""Tells a user which norms of a model run on the kernels, and what that gains."""

import dataclasses
from typing import Any

import torch
from torch import nn

from bn_ext._summary import text
from bn_ext._summary.norms import NormSummary, describe_norms
from bn_ext._summary.step import gpus_of
from bn_ext._summary.trial import Trial, try_each_way


@dataclasses.dataclass(frozen=True)
class Summary:
    norms: list[NormSummary]
    trial: Trial | None

    def __str__(self) -> str:
        rows = [("norm", "class", "converted", "fuses"), *map(_row, self.norms)]
        converted = sum(each.converted for each in self.norms)
        fused = sum(each.activation is not None for each in self.norms)
        verdict = f"{converted} of {len(self.norms)} norms converted, {fused} with an activation."
        if missed := sum(each.converted and each.reached is False for each in self.norms):
            verdict += f" {missed} of those converted did not reach the kernels."
        return f"{text.table(rows)}\n{verdict}" + (f"\n\n{self.trial}" if self.trial else "")


def _row(norm: NormSummary) -> tuple[str, ...]:
    fused = " and ".join(filter(None, (norm.activation, "dropout" if norm.dropout else None)))
    converted = "yes" if norm.converted else "no"
    return norm.name or "(the model)", norm.kind, converted, fused or f"nothing: {norm.reason}"


def summary(model: nn.Module, *inputs: Any, **keywords: Any) -> Summary:
    """Prints and returns, for each norm, whether it is converted and what it fuses, or why not.

    With an example input it also gives the time, the held memory and the peak memory of a training
    step, for stock and for each way to use bn_ext that could help this model. That runs on copies,
    so the model, its gradients and the random state stay as they are.

    Args:
        model: any module.
        inputs, keywords: the arguments of one call of the model.

    Example:
        >>> model = nn.Sequential(nn.BatchNorm1d(8), nn.ReLU())
        >>> found = bn_ext.summary(bn_ext.convert(model, fuse_activation=True))
        norm  class        converted  fuses
        0     BatchNorm1d  yes        relu
        1 of 1 norms converted, 1 with an activation.
    """
    example = (inputs, keywords) if inputs or keywords else None
    with torch.random.fork_rng(gpus_of(model)), torch.enable_grad():
        found = Summary(describe_norms(model, example), example and try_each_way(model, example))
    print(found)
    return found
