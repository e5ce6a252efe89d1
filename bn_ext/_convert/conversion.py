"""Swapping the batch norms of a whole model, in place.

Only classes change, so parameters, hooks and every reference to a module stay as they are.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn

from bn_ext._convert import classes, placeholders, survey
from bn_ext._convert.sequential import Sequential
from bn_ext._module.options import OWN_ATTRIBUTES, WithOptions
from bn_ext._spec.call import check_options, takes_options
from bn_ext._torch.modules import buffers_of
from bn_ext.layers import FusedBatchNorm, SyncBatchNorm


@takes_options
def convert[Model: nn.Module](
    model: Model,
    *,
    fuse_activation: bool = False,
    fuse_dropout: bool = False,
    sync: bool = False,
    process_group: Any = None,
    **options: Any,
) -> Model:
    """Puts every batch norm in `model` on bn_ext's kernels, in place, and returns `model`.

    Each layer stays an instance of its class. A norm that cannot be reached gives a warning, or
    with `sync` or an option a `ValueError`, and then nothing changes.

    A half-precision model gets float32 running statistics. Call `revert` before you hand its
    tensors to stock's layers, as `load_state_dict(assign=True)` does.

    Args:
        model: any module, or a bare layer.
        fuse_activation: each `nn.Sequential` runs a norm and the activation beside it as one call.
        fuse_dropout: also the `nn.Dropout` after them. Its masks then differ from stock's.
        sync: every norm becomes a `bn_ext.SyncBatchNorm`.
        process_group: the ranks to synchronize over. None is all of them.
        The others: options of `bn_ext.BatchNorm1d`. Those that are given are set on every layer.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU())
        >>> type(bn_ext.convert(model, fuse_activation=True)[1]) is bn_ext.BatchNorm1d
        True
    """
    if process_group is not None and not sync:
        raise ValueError("process_group needs sync=True")
    check_options(options)
    reached, left_behind = {}, []
    for name, norm in survey.norms_of(model).items():
        is_live = not survey.is_frozen_by_class(norm)
        insists = is_live and (sync or bool(options))
        with _naming("synchronize" if sync else "convert", name):
            reason = classes.why_unreachable(norm) if insists else survey.why_left_behind(norm)
            if reason is None:
                reached[norm] = _checked_class(norm, sync and is_live, options)
            elif insists:
                raise ValueError(reason)
            else:
                left_behind.append(f"{survey.title(name)}, since {reason}")

    placeholders.restore_activations(model)
    for norm, kind in reached.items():
        _convert_layer(norm, kind, process_group, options)
    for container in _containers_to_fuse(model) if fuse_activation or fuse_dropout else ():
        original = classes.original_class(classes.class_of(container))
        classes.set_class(container, classes.converted_class(original, False))
        if fuse_dropout:
            vars(container)["_fuses_dropout"] = True
    if left_behind:
        warnings.warn(
            f"bn_ext.convert left {len(left_behind)} of the norms as they were, such as "
            f"{left_behind[0]}. bn_ext.summary(model) lists them.",
            stacklevel=2,
        )
    return model


def revert[Model: nn.Module](model: Model) -> Model:
    """Gives every converted module in `model` its original class back, and returns `model`.

    A layer that was built from one of bn_ext's classes becomes stock's. If stock cannot express
    the options of some layer, this raises `ValueError` and changes nothing.

    Example:
        >>> type(bn_ext.revert(bn_ext.BatchNorm1d(8))) is nn.BatchNorm1d
        True
    """
    with_placeholder = {norm for norm, _ in placeholders.norms_with_placeholders(model)}
    originals: dict[nn.Module, type] = {}
    narrowed: dict[nn.Module, dict[str, Any]] = {}
    for name, module in model.named_modules():
        kind = classes.class_of(module)
        if (original := classes.original_class(kind)) is kind:
            continue
        originals[module] = original
        if not isinstance(module, WithOptions) or issubclass(original, WithOptions):
            continue
        with _naming("revert", name):
            for option, value in module.options_beyond_stock().items():
                if option != "activation" or module not in with_placeholder:
                    raise ValueError(f"stock has no {option}={value!r}")
            narrowed[module] = {}
            if isinstance(module, FusedBatchNorm):
                narrowed[module] = module._narrowed_running_statistics()

    placeholders.restore_activations(model)
    for module, original in originals.items():
        if isinstance(module, SyncBatchNorm) and not issubclass(original, nn.SyncBatchNorm):
            del module.process_group
        if isinstance(module, Sequential):
            vars(module).pop("_fuses_dropout", None)
        classes.set_class(module, original)
    for module, buffers in narrowed.items():
        buffers_of(module).update(buffers)
        for attribute in (*OWN_ATTRIBUTES, "_frozen_form"):
            vars(module).pop(attribute, None)
    return model


@contextlib.contextmanager
def _naming(action: str, name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot {action} {survey.title(name)}: {error}") from None


def _checked_class(norm: nn.Module, sync: bool, options: dict[str, Any]) -> type:
    if sync and isinstance(norm, nn.modules.lazy.LazyModuleMixin):
        raise ValueError("it is lazy, so run one batch first")
    original = classes.original_class(classes.class_of(norm))
    was_synchronized = isinstance(norm, SyncBatchNorm)
    kind = classes.converted_class(original, sync or was_synchronized)
    present = norm._changed_options() if isinstance(norm, WithOptions) else {}
    kind._check_options(norm, present | options)
    return kind


def _convert_layer(norm: Any, kind: type, process_group: Any, options: dict[str, Any]) -> None:
    had_group = isinstance(norm, nn.SyncBatchNorm)
    if not isinstance(norm, WithOptions) and (form := classes.frozen_form(norm)):
        vars(norm)["_frozen_form"] = tuple(form)
    classes.set_class(norm, kind)
    norm._set_options(options)
    if isinstance(norm, SyncBatchNorm) and (process_group is not None or not had_group):
        norm.process_group = process_group
    if isinstance(norm, FusedBatchNorm):
        norm._widen_running_statistics()


def _containers_to_fuse(model: nn.Module) -> list[nn.Sequential]:
    return [
        container
        for container in model.modules()
        if isinstance(container, nn.Sequential)
        and len(container) > 1
        and any(isinstance(child, WithOptions) for child in container)
        # Quantization looks its own containers up by their exact class.
        and not type(container).__module__.startswith("torch.ao")
        and (isinstance(container, Sequential) or classes.why_unreachable(container) is None)
    ]
