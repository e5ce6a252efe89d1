"""Batch normalization for PyTorch on fused CPU and CUDA kernels."""

from . import native
from .conversion import convert, revert
from .explanation import explain
from .functional import batch_norm
from .layers import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    LazyBatchNorm1d,
    LazyBatchNorm2d,
    LazyBatchNorm3d,
    SyncBatchNorm,
)
from .memory import save_memory
from .native.connection import connect
from .private import names
from .routing.autograd import BatchNormFunction
from .summaries import summary

connect(native.module)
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
