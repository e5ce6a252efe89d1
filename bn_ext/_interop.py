"""Keeps other libraries' tools from misreading our layers. None of them is ever imported."""

import operator
import sys
from types import FrameType
from typing import Any

from torch import nn

from bn_ext._spec.call import OPTIONS
from bn_ext._torch.modules import StockBatchNorm

# Tables that are keyed by a layer's exact class: the module, the table's path in it, and whether
# an entry for the stock class should serve subclasses too.
_TABLES = (
    # A batch norm that Opacus misses makes its privacy budget false.
    ("opacus.validators.module_validator", "ModuleValidator.VALIDATORS", True),
    ("opacus.validators.module_validator", "ModuleValidator.FIXERS", False),
    ("thop.profile", "register_hooks", False),
    ("torch_pruning.utils.op_counter", "MODULES_MAPPING", False),
)

_IN_EVALUATION = ("activation", "channel_dim")
# The functions that build a new module from stock's attributes alone, with the options that
# would be lost. A constructor goes by the name of its module.
_REPLACERS = {
    "convert_sync_batchnorm": tuple(OPTIONS),  # torch's, which trainers call unasked, and timm's
    "_batchnorm_to_groupnorm": _IN_EVALUATION,  # Opacus
    "_batchnorm_to_instancenorm": _IN_EVALUATION,
    "freeze_batch_norm_2d": _IN_EVALUATION,  # timm
    "torch.utils.mkldnn": _IN_EVALUATION,
}
# Those that only read the layer's values.
_FOLDERS = {
    "fuse_conv_bn_eval": _IN_EVALUATION,
    "fuse_linear_bn_eval": ("activation",),
    "fuse_conv_and_bn": _IN_EVALUATION,  # ultralytics
    "fuse_deconv_and_bn": _IN_EVALUATION,
    "unfreeze_batch_norm_2d": _IN_EVALUATION,  # timm
}


def enter_in_tables(kind: type, original: type) -> None:
    """Has each imported tool treat the class `kind` as it does the class `original`."""
    for module, path, serves_subclasses in _TABLES:
        if module not in sys.modules:
            continue
        try:
            table = operator.attrgetter(path)(sys.modules[module])
        except AttributeError:
            continue  # another version of the tool, or one that is still being imported
        for known in kind.__mro__ if serves_subclasses else (original,):
            if known in table:
                table.setdefault(kind, table[known])
                break


def check_reader(layer: Any, frame: FrameType) -> None:
    """Raises if `frame` is a tool that is about to rebuild the layer and lose an option."""
    name = frame.f_code.co_name
    name = frame.f_globals.get("__name__", "") if name == "__init__" else name
    loses = _REPLACERS.get(name) or _FOLDERS.get(name)
    if loses is None:
        return
    options = layer.options_beyond_stock()
    if lost := {option: options[option] for option in loses if option in options}:
        remedy = "Reset that option first, and apply it yourself"
        if name == "convert_sync_batchnorm":
            first = "Use bn_ext.convert(model, sync=True) in its place, and"
            if isinstance(layer, nn.SyncBatchNorm):
                first = "This layer is synchronized already, so"
            remedy = f"{first} have no trainer convert it: give Lightning sync_batchnorm=False"
        raise ValueError(f"{name} would drop {lost}. {remedy}.")
    if name == "freeze_batch_norm_2d" and isinstance(layer, nn.BatchNorm1d | nn.BatchNorm3d):
        raise ValueError(f"{name} takes every synchronized norm for a 2d one, and this is not")
    if name in _REPLACERS and isinstance(layer, StockBatchNorm):
        # The new module takes over the buffers, and needs them in its weight's dtype.
        layer._narrow_running_statistics()  # type: ignore[operator]


def is_asked_by_ddps_device_check() -> bool:
    """Whether the caller is where DistributedDataParallel refuses nn.SyncBatchNorm on the CPU."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_name in ("named_modules", "modules"):
        frame = frame.f_back
    return frame.f_code.co_name == "_passing_sync_batchnorm_handle"
