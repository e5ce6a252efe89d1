"""Keeps a layer's running statistics in at least float32.

In half precision a variance overflows, and a small update is rounded away.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bn_ext._spec import checks
from bn_ext._torch.modules import buffers_of

_STATISTICS = ("running_mean", "running_var")


class WideStatistics(nn.Module):
    """Widens the running statistics again after whatever may have narrowed them."""

    # False for a converted class with a forward of its own, which may rely on stock's dtypes.
    _widens_statistics = True

    def _widen_running_statistics(self, originals: dict[str, Any] | None = None) -> None:
        buffers = buffers_of(self)
        for name in _STATISTICS if self._widens_statistics else ():
            if (buffer := buffers.get(name)) is not None and buffer.dtype in checks.HALF_DTYPES:
                buffers[name] = (originals or buffers)[name].to(buffer.device, torch.float32)

    def _narrowed_running_statistics(self) -> dict[str, Tensor]:
        """The buffers that stock would hold in another dtype: that of the parameters."""
        dtype = next((each.dtype for each in self.parameters(recurse=False)), None)
        wide = {name: buffers_of(self).get(name) for name in _STATISTICS}
        if dtype not in checks.HALF_DTYPES or any(each is None for each in wide.values()):
            return {}
        narrow = {name: each.to(dtype) for name, each in wide.items()}  # type: ignore[union-attr]
        for name, each in narrow.items():
            has_values = not (each.is_meta or nn.parameter.is_lazy(each))
            if has_values and each.isinf().sum() > wide[name].isinf().sum():  # type: ignore[union-attr]
                raise ValueError(f"stock keeps {name} in {dtype}, where it overflows")
        return narrow

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        originals = dict(buffers_of(self))
        super()._apply(fn, recurse)
        self._widen_running_statistics(originals)
        # Module.type casts even the counter, which would then stall.
        if (
            counter := buffers_of(self).get("num_batches_tracked")
        ) is not None and counter.is_floating_point():
            self.num_batches_tracked = originals["num_batches_tracked"].to(
                counter.device, torch.int64
            )
        return self

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        self._widen_running_statistics()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._widen_running_statistics()
