"""Batch normalization for PyTorch on fused CPU and CUDA kernels."""

from bn_ext import _kernels
from bn_ext._convert.conversion import convert, revert
from bn_ext._kernels.connection import connect
from bn_ext._kernels.explanation import explain
from bn_ext._memory.block import save_memory
from bn_ext._ops.autograd import BatchNormFunction
from bn_ext._summary.summary import summary
from bn_ext._torch import names
from bn_ext.functional import batch_norm
from bn_ext.layers import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    LazyBatchNorm1d,
    LazyBatchNorm2d,
    LazyBatchNorm3d,
    SyncBatchNorm,
)

connect(_kernels.module)
names.warn_of_lack("uses PyTorch's operators in place of its kernels", names.MISSING)
del connect, names

__version__ = "0.2.0"

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "BatchNormFunction",
    "LazyBatchNorm1d",
    "LazyBatchNorm2d",
    "LazyBatchNorm3d",
    "SyncBatchNorm",
    "batch_norm",
    "convert",
    "explain",
    "revert",
    "save_memory",
    "summary",
]
