"""Says of each norm whether it runs on the kernels, and what it fuses."""

import dataclasses
from typing import Any

from torch import nn

from bn_ext._convert import foreign, survey
from bn_ext._convert.conversion import _containers_to_fuse
from bn_ext._convert.sequential import Fusion, Sequential, fusion_at
from bn_ext._fold.norms import has_known_forward
from bn_ext._module.options import WithOptions
from bn_ext._summary.step import Arguments
from bn_ext._torch.copies import copy_of

_OWN_FORWARD = {
    True: "it has its own forward, which reached the kernels in the example",
    False: "it has its own forward, which did not reach the kernels in the example",
    None: "it has its own forward, which reaches the kernels only if it calls super().forward",
}


@dataclasses.dataclass(frozen=True)
class NormSummary:
    name: str
    kind: str
    converted: bool
    activation: str | None  # what an eager call fuses, with the model as it is now
    reason: str | None  # why the norm is not converted, or else why it fuses no activation
    dropout: bool = False  # whether that call also fuses a dropout
    # Whether its calls come to bn_ext. None for a forward of its own that no example has run.
    reached: bool | None = True


def describe_norms(model: nn.Module, example: Arguments | None = None) -> list[NormSummary]:
    reached = _run_own_forwards(model, example) if example else {}
    containers = _containers_to_fuse(model)
    fusing = [each for each in containers if isinstance(each, Sequential)]
    fusions, possible = _fusions(fusing), _fusions(containers)
    found = []
    for name, norm in survey.norms_of(model).items():
        kind = type(norm).__name__
        if not isinstance(norm, WithOptions):
            why = survey.why_left_behind(norm) or "convert has not been called on it"
            found.append(NormSummary(name, kind, False, None, why, reached=False))
            continue
        activation, dropout = _fused(norm, fusions.get(norm))
        if _has_own_forward(norm):
            is_reached = reached.get(name)
            reason = _OWN_FORWARD[is_reached]
        else:
            is_reached, reason = True, _why_nothing_is_fused(norm, possible)
        found.append(
            NormSummary(
                name, kind, True, activation, None if activation else reason, dropout, is_reached
            )
        )
    return found


def _has_own_forward(norm: nn.Module) -> bool:
    return isinstance(norm, WithOptions) and not has_known_forward(norm)


def _run_own_forwards(model: nn.Module, example: Arguments) -> dict[str, bool]:
    """For each converted norm whose own forward the example runs, whether that came to ours."""
    names = [name for name, norm in survey.norms_of(model).items() if _has_own_forward(norm)]
    if not names:
        return {}
    model, (args, kwargs) = copy_of(model), copy_of(example)
    reached: dict[str, bool] = {}

    def watch(name: str, norm: Any) -> None:
        ours = norm._normalize

        def note_call(*_: Any) -> None:
            reached.setdefault(name, False)

        def normalize(*args: Any, **kwargs: Any) -> Any:
            reached[name] = True
            return ours(*args, **kwargs)

        norm.register_forward_pre_hook(note_call)
        vars(norm)["_normalize"] = normalize

    for name in names:
        watch(name, model.get_submodule(name))
    model(*args, **kwargs)
    return reached


def _fusions(containers: list[Any]) -> dict[nn.Module, Fusion | None]:
    """For each child of the containers, the call that it would make if they fuse."""
    found: dict[nn.Module, Fusion | None] = {}
    for container in containers:
        modules, index = tuple(container), 0
        while index < len(modules):
            found.setdefault(modules[index], None)
            if fusion := fusion_at(modules, index, getattr(container, "_fuses_dropout", False)):
                found[fusion.norm] = fusion
            index = fusion.end if fusion else index + 1
    return found


def _holds_its_activation(norm: nn.Module) -> bool:
    return isinstance(norm, foreign.NormThenActivation | foreign.FrozenNormThenActivation)


def _fused(norm: WithOptions, fusion: Fusion | None) -> tuple[str | None, bool]:
    """The name of the activation in the norm's call, and whether a dropout is in it."""
    fused = fusion.activation if fusion else None
    if _holds_its_activation(norm):
        fused = foreign.own_activation(norm)
    activation = fused[0] if fused else norm.options_beyond_stock().get("activation")
    return activation, bool(fusion and fusion.dropout) or (norm.training and norm._has_dropout())


def _why_nothing_is_fused(norm: nn.Module, possible: dict[nn.Module, Fusion | None]) -> str:
    if isinstance(norm, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy, and fuses no neighbour until after its first batch"
    if _holds_its_activation(norm):
        return "the kernels cannot take its own activation, or a hook watches that"
    if norm not in possible:
        return 'no fusing Sequential holds it, but backend="bn_ext" sees what follows it'
    if (fusion := possible[norm]) and fusion.activation:
        return f"fuse_activation=True would fuse {fusion.activation[0]}"
    return "its neighbours are no activation that it can fuse, or a hook watches them"
