"""Batch normalization for PyTorch on fused CPU and CUDA kernels."""

from bn_ext import _kernels, _pickles  # noqa: F401
from bn_ext._convert.conversion import convert, revert
from bn_ext._convert.frozen import declare_frozen
from bn_ext._fold.folding import fold
from bn_ext._kernels import connection as _connection
from bn_ext._kernels.explanation import explain
from bn_ext._memory.block import save_memory
from bn_ext._pooling import pool_statistics
from bn_ext._summary.summary import summary
from bn_ext.functional import BatchNormFunction, batch_norm
from bn_ext.layers import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    LazyBatchNorm1d,
    LazyBatchNorm2d,
    LazyBatchNorm3d,
    SyncBatchNorm,
)

_connection.connect(_kernels.module)

__version__ = "0.3.0"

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
    "declare_frozen",
    "explain",
    "fold",
    "pool_statistics",
    "revert",
    "save_memory",
    "summary",
]
