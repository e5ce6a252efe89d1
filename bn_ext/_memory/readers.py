"""Which of torch's functions are known to only read their arguments."""

import functools
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bn_ext._torch import memory

# They read no element, so there is nothing to follow.
METADATA = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.storage_offset, Tensor.__len__),
    *(Tensor.is_contiguous, Tensor.is_floating_point, Tensor.is_complex, Tensor.is_inference),
    *(Tensor.element_size, Tensor.get_device, Tensor.register_hook, Tensor.retain_grad),
    # An attribute such as `shape`, or a view such as `mT`, which is then known by its storage.
    *(
        each.__get__
        for owner in Tensor.__mro__
        for each in vars(owner).values()
        if isinstance(each, types.GetSetDescriptorType)
    ),
}
# ATen has no operator of these names.
_WITHOUT_SCHEMA = {
    *(Tensor.__getitem__, Tensor.__matmul__, Tensor.__pow__, Tensor.__rsub__, Tensor.__rdiv__),
    *(Tensor.float, Tensor.double, Tensor.half, Tensor.bfloat16, Tensor.__repr__, Tensor.tolist),
    *(F.interpolate, F.normalize, F.grid_sample, F.cross_entropy),
    *(F.dropout1d, F.dropout2d, F.dropout3d),
}


@functools.lru_cache(maxsize=4096)
def _is_reader(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if "batch_norm" in name or "instance_norm" in name:
        return False  # their schemas hide the update of the running statistics
    is_torchs = any(getattr(owner, name, None) is function for owner in (Tensor, torch, F))
    return function in _WITHOUT_SCHEMA or (is_torchs and memory.writes_only_to_out(name))


def only_reads(function: Any, kwargs: dict[str, Any]) -> bool:
    return _is_reader(function) and kwargs.get("out") is None and not kwargs.get("inplace")
