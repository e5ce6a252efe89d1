"""Forwards for the norms of timm and torchvision, which do their own arithmetic.

Their classes are known by name, so neither library is imported.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.jit import is_scripting

from bn_ext._convert.fusion import activation_at, may_fuse_now
from bn_ext._dispatch.route import run
from bn_ext._module.options import WithOptions, watched
from bn_ext._module.tracing import as_graph_node
from bn_ext._reference import formula
from bn_ext._spec.activations import Fused
from bn_ext._spec.call import Call


def own_activation(layer: Any) -> Fused | None:
    """What one of timm's layers can fuse of its children `drop` and `act`."""
    if layer._has_activation():
        return None
    followers = _followers(layer)
    found = activation_at(followers, 0)
    return found[0] if found and found[1] == len(followers) else None


def _followers(layer: nn.Module) -> list[nn.Module]:
    return [getattr(layer, name) for name in ("drop", "act") if hasattr(layer, name)]


def _normalize_and_activate(layer: Any, x: Tensor, **extras: Any) -> Tensor:
    if may_fuse_now() and (fused := own_activation(layer)):
        return layer._normalize(x, fused=fused, **extras)
    x = layer._normalize(x, **extras)
    for module in _followers(layer):
        x = module(x)
    return x


class NormThenActivation(nn.Module):
    """For timm's BatchNormAct2d and SyncBatchNormAct. Their converted class has our layer below."""

    _traced_method = "_normalize_and_activate"
    _normalize_and_activate = _normalize_and_activate

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        lengths: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if is_scripting():
            return self.act(self.drop(self._normalize_scripted(x, mask, lengths, residual)))  # type: ignore[operator]
        else:
            extras = {"mask": mask, "lengths": lengths, "residual": residual}
            if isinstance(x, Proxy):
                return as_graph_node(self, NormThenActivation, x, extras)
            return self._normalize_and_activate(x, mask=mask, lengths=lengths, residual=residual)


class FrozenNorm(WithOptions):
    """For FrozenBatchNorm2d, which keeps its weight, bias and statistics in buffers."""

    __jit_unused_properties__ = ["eps"]  # noqa: RUF012
    _traced_method = "_normalize"

    eps = watched("eps")
    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def forward(self, x: Tensor) -> Tensor:
        if is_scripting():
            return self._normalize_scripted(x)
        else:
            if isinstance(x, Proxy):
                return as_graph_node(self, FrozenNorm, x, {})
            return self._normalize(x)

    def _call(self) -> Call:
        mean, var, eps = self.running_mean, self.running_var, float(self.eps)
        return Call(*self._option_values, running_mean=mean, running_var=var, eps=eps)  # type: ignore[misc]

    def _normalize_scripted(self, x: Tensor) -> Tensor:
        x = x.to(torch.promote_types(x.dtype, self.weight.dtype))
        return formula.batch_norm(x, self.weight, self.bias, None, self._call())

    def _normalize(self, x: Tensor, fused: Fused | None = None) -> Tensor:
        call, weight, bias = self._call()._replace(frozen=True), self.weight, self.bias
        if fused is not None:
            call = call._replace(activation=fused[0], negative_slope=fused[1])
        # The originals promote and broadcast, as any product of tensors does.
        if x.dtype != weight.dtype:
            dtype = torch.promote_types(x.dtype, weight.dtype)
            x, weight, bias = x.to(dtype), weight.to(dtype), bias.to(dtype)
            mean, var = self.running_mean.to(dtype), self.running_var.to(dtype)
            call = call._replace(running_mean=mean, running_var=var)
        if call.channel_dim != 1 or (x.dim() == 4 and x.shape[1] == weight.shape[0]):
            return run(x, weight, bias, None, call)
        x, _ = torch.broadcast_tensors(x, weight.reshape(1, -1, 1, 1))
        return run(x.flatten(0, -4), weight, bias, None, call).reshape(x.shape)


class FrozenNormThenActivation(FrozenNorm):
    """For timm's FrozenBatchNormAct2d."""

    _traced_method = "_normalize_and_activate"
    _normalize_and_activate = _normalize_and_activate

    def forward(self, x: Tensor) -> Tensor:
        if is_scripting():
            return self.act(self.drop(self._normalize_scripted(x)))  # type: ignore[operator]
        else:
            if isinstance(x, Proxy):
                return as_graph_node(self, FrozenNormThenActivation, x, {})
            return self._normalize_and_activate(x)


ADAPTERS: dict[tuple[str, str], Any] = {
    ("timm", "BatchNormAct2d"): NormThenActivation,
    ("timm", "SyncBatchNormAct"): NormThenActivation,
    ("timm", "FrozenBatchNormAct2d"): FrozenNormThenActivation,
    # timm uses this one too.
    ("torchvision", "FrozenBatchNorm2d"): FrozenNorm,
}


def adapter_for(kind: type) -> type | None:
    if "_original" in vars(kind):
        return None
    return ADAPTERS.get((kind.__module__.partition(".")[0], kind.__qualname__))
