"""Makes the folded copy, and checks each change against the original."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bn_ext._convert import placeholders, survey
from bn_ext._convert.conversion import convert
from bn_ext._convert.neighbours import skip_idle
from bn_ext._fold import norms, weights
from bn_ext._fold.example import Example, Reference
from bn_ext._fold.flow import Flow
from bn_ext._fold.plan import Fold, Plan
from bn_ext._kernels.explanation import explain
from bn_ext._torch.copies import copy_of


def fold[Model: nn.Module](model: Model, *example_inputs: Any, **example_keywords: Any) -> Model:
    """Returns a copy of `model` for inference, with its batch norms folded into weights.

    Each norm goes into the Linear or convolution before it, or else into the one after it. The copy
    is in evaluation mode and holds nothing of bn_ext. A warning names the norms that stay, and why.

    What is safe comes from one run of the example, so the copy is for calls that take the same
    branches, with inputs of the same rank. Its output for the example is checked against `model`'s.

    Args:
        model: any module, converted or not. It stays as it is.
        example_inputs, example_keywords: the arguments of one call of the model.

    Raises:
        ValueError: if stock's modules cannot express the model.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 4), bn_ext.BatchNorm1d(4, activation="relu"))
        >>> bn_ext.fold(model, torch.randn(2, 8))
        Sequential(
          (0): Linear(in_features=8, out_features=4, bias=True)
          (1): ReLU()
        )
    """
    _check_model(model)
    example = Example(example_inputs, example_keywords)
    # The copy gets ordinary tensors, whatever mode the caller is in.
    with torch.inference_mode(False), torch.no_grad():
        evaluating = copy_of(model)
        evaluating.eval()
        converted = _converted(evaluating)
        flow = Flow(copy_of(converted), model, example)
        plan, reference = Plan(flow), Reference(evaluating, example)
        folded, folds = _with_agreeing(converted, plan.folds, _apply, reference)
        norms.make_stock(folded)
        _check_copy(folded, reference)
        ran = [name for name, each in flow.model.named_modules() if flow.calls[each]]
        lean, _ = _with_agreeing(folded, _with_idle_modules(folded, ran), _drop_idle, reference)
    differing = "the copy does not give the original's output without it"
    _warn_of(plan.reasons | {each.norm: differing for each in plan.folds if each not in folds})
    return lean


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"fold takes an nn.Module, not {type(model).__name__}")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("cannot fold a lazy model: run one batch first")
    if any(type(each).__name__ == "OptimizedModule" for each in model.modules()):
        raise ValueError("cannot fold what torch.compile returns: pass the module that it took")


def _converted[Model: nn.Module](model: Model) -> Model:
    """A copy in which the norms of every library have one form, which is ours."""
    model = copy_of(model)
    placeholders.restore_activations(model)
    for norm in survey.norms_of(model).values():
        if survey.why_left_behind(norm) is None:
            convert(norm)
    return model


def _with_agreeing[Model: nn.Module, Change](
    model: Model,
    changes: list[Change],
    apply: Callable[[Model, Change], None],
    reference: Reference,
) -> tuple[Model, list[Change]]:
    """The model with those changes that keep its output for the example, and a list of them.

    A run does not show everything, such as a forward that reads a norm's `num_features`.
    """
    if not changes:
        return model, []
    changed = copy_of(model)
    for change in changes:
        apply(changed, change)
    if reference.agrees_with(changed):
        return changed, changes
    if len(changes) == 1:
        return model, []
    half = len(changes) // 2
    model, first = _with_agreeing(model, changes[:half], apply, reference)
    model, second = _with_agreeing(model, changes[half:], apply, reference)
    return model, first + second


def _apply(model: nn.Module, fold: Fold) -> None:
    norm, layer = model.get_submodule(fold.norm), model.get_submodule(fold.layer)
    scale, shift = norms.scale_and_shift(norm)
    if fold.start is None:
        weights.fold_into_output(layer, fold.groups, scale, shift, fold.is_transposed)
    else:
        weights.fold_into_input(layer, fold.groups, scale, shift, fold.start)
    norms.remove(norm)


def _check_copy(model: nn.Module, reference: Reference) -> None:
    with explain() as explanation:
        agrees = reference.agrees_with(model)
    if explanation.kernel_calls or explanation.fallbacks:
        raise ValueError("cannot fold this model: its forward calls bn_ext itself")
    if not agrees:
        raise ValueError(
            "cannot fold this model: with stock's layers, it does not give the same output for the "
            "example"
        )


def _idle_children(container: nn.Module) -> list[str]:
    """The names of the identities and idle dropouts in a container that only calls each in turn."""
    if type(container).forward is not nn.Sequential.forward or "forward" in vars(container):
        return []
    # Unlike named_children, this lists a module as often as the container holds it.
    inside = container.named_modules(remove_duplicate=False)
    return [name for name, each in inside if name and "." not in name and skip_idle([each], 0)]


def _with_idle_modules(model: nn.Module, names: list[str]) -> list[str]:
    modules = dict(model.named_modules())
    return [name for name in names if name in modules and _idle_children(modules[name])]


def _drop_idle(model: nn.Module, name: str) -> None:
    """At a batch of one, even an identity's call takes a good part of a small Linear's time."""
    container = model.get_submodule(name)
    for child in _idle_children(container):
        delattr(container, child)


def _warn_of(reasons: dict[str, str]) -> None:
    if reasons:
        lines = "".join(f"\n  {survey.title(name)}: {why}" for name, why in reasons.items())
        warnings.warn(f"bn_ext.fold left {len(reasons)} of the norms:{lines}", stacklevel=3)
