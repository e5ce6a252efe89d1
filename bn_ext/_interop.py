"""Keeps other libraries' tools from misreading our layers. None of them is ever imported."""

import operator
import sys
from typing import Any, NamedTuple

from torch import nn

from bn_ext._spec.call import OPTIONS

# Tables that are keyed by a layer's exact class: the module, the table's path in it, and whether
# an entry for the stock class should serve subclasses too.
_TABLES = (
    # A batch norm that Opacus misses makes its privacy budget false.
    ("opacus.validators.module_validator", "ModuleValidator.VALIDATORS", True),
    ("opacus.validators.module_validator", "ModuleValidator.FIXERS", False),
    ("thop.profile", "register_hooks", False),
    ("torch_pruning.utils.op_counter", "MODULES_MAPPING", False),
)


class _Tool(NamedTuple):
    """A function that takes a layer for stock's, and reads only stock's attributes."""

    loses: tuple[str, ...]  # the options that it would drop
    # Whether its result needs the running statistics in the dtype of the weight.
    needs_one_dtype: bool = False
    remedy: str = "Reset that option first, and apply it yourself"
    takes_any_rank_for_2d: bool = False


_ALL = tuple(OPTIONS)
_IN_EVALUATION = ("activation", "channel_dim", "dropout")
_SYNC_REMEDY = (
    "Use bn_ext.convert(model, sync=True) in its place, unless the layer is synchronized already, "
    "and have no trainer convert it: give Lightning sync_batchnorm=False"
)
_SYNCHRONIZER = _Tool(_ALL, True, _SYNC_REMEDY)
_AVERAGER = _Tool(
    ("frozen",),
    remedy="It would wipe the layer's statistics. Use Lightning's WeightAveraging callback, and "
    "then torch.optim.swa_utils.update_bn or bn_ext.pool_statistics",
)
_SWA_CHECK = "StochasticWeightAveraging.pl_module_contains_batch_norm"

# By module and qualified name. All that an entry can do is raise an error with the remedy.
_TOOLS = {
    ("torch.nn.modules.batchnorm", "SyncBatchNorm.convert_sync_batchnorm"): _SYNCHRONIZER,
    ("torch.nn.utils.fusion", "fuse_conv_bn_eval"): _Tool(_IN_EVALUATION),
    ("torch.nn.utils.fusion", "fuse_linear_bn_eval"): _Tool(("activation", "dropout")),
    ("torch.utils.mkldnn", "MkldnnBatchNorm.__init__"): _Tool(_IN_EVALUATION, True),
    ("timm.layers.norm_act", "convert_sync_batchnorm"): _SYNCHRONIZER,
    ("timm.layers.norm_act", "freeze_batch_norm_2d"): _Tool(
        _IN_EVALUATION, True, takes_any_rank_for_2d=True
    ),
    ("timm.layers.norm_act", "unfreeze_batch_norm_2d"): _Tool(_IN_EVALUATION),
    ("opacus.validators.batch_norm", "_batchnorm_to_groupnorm"): _Tool(_IN_EVALUATION),
    ("opacus.validators.batch_norm", "_batchnorm_to_instancenorm"): _Tool(_IN_EVALUATION),
    ("ultralytics.utils.torch_utils", "fuse_conv_and_bn"): _Tool(_IN_EVALUATION),
    ("ultralytics.utils.torch_utils", "fuse_deconv_and_bn"): _Tool(_IN_EVALUATION),
    ("mmengine.model.utils", "convert_sync_batchnorm"): _SYNCHRONIZER,
    ("mmengine.model.utils", "revert_sync_batchnorm"): _Tool(_ALL, True),
    ("mmengine.model.efficient_conv_bn_eval", "efficient_conv_bn_eval_forward"): _Tool(
        _IN_EVALUATION, True
    ),
    ("lightning.pytorch.callbacks.stochastic_weight_avg", _SWA_CHECK): _AVERAGER,
    ("pytorch_lightning.callbacks.stochastic_weight_avg", _SWA_CHECK): _AVERAGER,
}
_WALKERS = ("named_modules", "modules", "<genexpr>")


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


def _caller() -> tuple[str, str]:
    """The module and qualified name of whoever read a layer's attribute, or walked the modules."""
    frame = sys._getframe(3)
    while frame.f_back is not None and frame.f_code.co_name in _WALKERS:
        frame = frame.f_back
    return frame.f_globals.get("__name__", ""), frame.f_code.co_qualname.rpartition("<locals>.")[2]


def check_reader(layer: Any) -> None:
    """Raises if the layer is being read by a known tool that would get it wrong."""
    module, name = _caller()
    if (tool := _TOOLS.get((module, name))) is None:
        return
    options = layer.options_beyond_stock()
    if lost := {option: options[option] for option in tool.loses if option in options}:
        raise ValueError(f"{name} would drop {lost}. {tool.remedy}.")
    if tool.takes_any_rank_for_2d and isinstance(layer, nn.BatchNorm1d | nn.BatchNorm3d):
        raise ValueError(f"{name} takes every synchronized norm for a 2d one, and this is not")
    dtypes = {each.dtype for each in (layer.weight, layer.running_var) if each is not None}
    if tool.needs_one_dtype and len(dtypes) > 1 and layer.running_var.dtype.itemsize > 2:
        raise ValueError(
            f"{name} needs running statistics in the weight's dtype, and bn_ext keeps them in "
            "float32. Call bn_ext.revert(model) first, and convert the model again afterwards."
        )


def is_asked_by_ddps_device_check() -> bool:
    """Whether the caller is where DistributedDataParallel refuses nn.SyncBatchNorm on the CPU."""
    check = "DistributedDataParallel._passing_sync_batchnorm_handle"
    return _caller() == ("torch.nn.parallel.distributed", check)
