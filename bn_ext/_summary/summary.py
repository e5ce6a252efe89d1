"""Tells a user which norms of a model run on the kernels, and what that gains."""

import dataclasses
from typing import Any

from torch import nn

from bn_ext._convert import foreign, survey
from bn_ext._convert.sequential import Sequential, fusion_at
from bn_ext._module.options import WithOptions
from bn_ext._summary.trial import Trial, compare_with_stock


@dataclasses.dataclass(frozen=True)
class NormSummary:
    name: str
    kind: str
    converted: bool
    activation: str | None  # what an eager call fuses, with the model as it is now
    reason: str | None  # why the norm is not converted, or else why it fuses nothing


@dataclasses.dataclass(frozen=True)
class Summary:
    norms: list[NormSummary]
    trial: Trial | None

    def __str__(self) -> str:
        rows = [("norm", "class", "converted", "fuses")] + [
            (
                each.name or "(the model)",
                each.kind,
                "yes" if each.converted else "no",
                each.activation or f"nothing: {each.reason}",
            )
            for each in self.norms
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        converted = sum(each.converted for each in self.norms)
        fused = sum(each.activation is not None for each in self.norms)
        verdict = f"{converted} of {len(self.norms)} norms converted, {fused} with an activation."
        return "\n".join([*lines, f"{verdict} {self.trial or ''}".rstrip()])


def summary(model: nn.Module, *inputs: Any, **keywords: Any) -> Summary:
    """Prints and returns, for each norm, whether it is converted and what it fuses, or why not.

    With an example input it also times a step against stock, and measures the memory that is kept
    for backward. That runs on copies, so the model, its gradients and the random state stay as
    they are. A model with no converted norm is tried as `convert(fuse_activation=True)` leaves it.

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
    in_containers = _fused_by_containers(model)
    norms = [_describe(name, norm, in_containers) for name, norm in survey.norms_of(model).items()]
    trial = compare_with_stock(model, inputs, keywords) if inputs or keywords else None
    found = Summary(norms, trial)
    print(found)
    return found


def _fused_by_containers(model: nn.Module) -> dict[nn.Module, str | None]:
    """For each child of a fusing container, its activation."""
    found: dict[nn.Module, str | None] = {}
    for container in model.modules():
        modules, index = tuple(container) if isinstance(container, Sequential) else (), 0
        while index < len(modules):
            found.setdefault(modules[index], None)
            if fusion := fusion_at(modules, index, container._fuses_dropout):
                found[fusion.norm] = fusion.activation and fusion.activation[0]
            index = fusion.end if fusion else index + 1
    return found


def _describe(name: str, norm: Any, in_containers: dict[nn.Module, str | None]) -> NormSummary:
    kind = type(norm).__name__
    if not isinstance(norm, WithOptions):
        reason = survey.why_left_behind(norm) or "convert has not been called on it"
        return NormSummary(name, kind, False, None, reason)
    activation = norm.options_beyond_stock().get("activation") or in_containers.get(norm)
    if isinstance(norm, foreign.NormThenActivation | foreign.FrozenNormThenActivation):
        activation = activation or (foreign.own_activation(norm) or [None])[0]
        reason = "its own activation is not one of the kernels', or is watched by a hook"
    elif norm in in_containers:
        reason = "its neighbours are none of the kernels' activations, or are watched by a hook"
    else:
        reason = 'no fusing Sequential holds it; try fuse_activation=True, or backend="bn_ext"'
    return NormSummary(name, kind, True, activation, None if activation else reason)
