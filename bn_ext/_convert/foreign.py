"""Forwards for other people's norms that do their own arithmetic.

Their classes are known by name, so none of their libraries is imported.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from bn_ext._convert import frozen
from bn_ext._convert.neighbours import activation_at, may_fuse_now
from bn_ext._dispatch import entry
from bn_ext._module.options import WithOptions, watched
from bn_ext._module.tracing import as_graph_node
from bn_ext._spec.activations import Fused, activate
from bn_ext._spec.call import Call, new_call


def own_activation(layer: Any) -> Fused | None:
    """What one of timm's layers can fuse of its children `drop` and `act`."""
    if layer._has_activation() or layer._has_dropout():
        return None
    followers = _followers(layer)
    found = activation_at(followers, 0)
    if not found or found[1] != len(followers):
        return None
    return None if isinstance(layer, FrozenNorm) and not layer._may_fuse(found[0]) else found[0]


def _followers(layer: nn.Module) -> list[nn.Module]:
    return [getattr(layer, name) for name in ("drop", "act") if hasattr(layer, name)]


def _normalize_and_activate(layer: Any, x: Tensor, **extras: Any) -> Tensor:
    if type(x) is Tensor and may_fuse_now() and (fused := own_activation(layer)):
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
        extras = {"mask": mask, "lengths": lengths, "residual": residual}
        if isinstance(x, Proxy):
            return as_graph_node(self, NormThenActivation, x, extras)
        return self._normalize_and_activate(x, mask=mask, lengths=lengths, residual=residual)


class FrozenNorm(WithOptions):
    """For a frozen class, which keeps its weight, bias and statistics in buffers."""

    _traced_method = "_normalize"
    # What `frozen.examine` found, as a plain tuple for the sake of pickles.
    _frozen_form = tuple(frozen.TORCHVISIONS)

    eps = watched("eps")
    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy):
            return as_graph_node(self, FrozenNorm, x, {})
        return self._normalize(x)

    def _eps(self) -> float:
        literal = self._frozen_form[0]
        return float(self.eps if literal is None else literal)  # type: ignore[arg-type]

    def _may_fuse(self, activation: Fused | None, dropout: float | None = None) -> bool:
        """Whether the fused call would keep no input, which the original lets its caller change."""
        if activation is None or activation[0] == "relu_first" or not torch.is_grad_enabled():
            return True
        return activation[0] == "relu" and not dropout

    def _normalize(
        self, x: Tensor, fused: Fused | None = None, dropout: float | None = None
    ) -> Tensor:
        weight, bias, mean, var = self.weight, self.bias, self.running_mean, self.running_var
        options = self._options_in_force(fused, dropout)
        call = new_call(options, running_mean=mean, running_var=var, eps=self._eps())
        _, ranks, is_product = self._frozen_form
        fits = call.channel_dim != 1 or (x.dim() in ranks and x.shape[1] == len(weight))  # type: ignore[operator]
        if fits and x.dtype == weight.dtype:
            return entry.normalize(x, weight, bias, None, call)
        if not is_product:
            return self._with_own_forward(x, call)
        # The original promotes and broadcasts, as any product of tensors does.
        dtype = torch.promote_types(x.dtype, weight.dtype)
        x, weight, bias, mean, var = (each.to(dtype) for each in (x, weight, bias, mean, var))
        call = call._replace(running_mean=mean, running_var=var)
        if fits:
            return entry.normalize(x, weight, bias, None, call)
        x, _ = torch.broadcast_tensors(x, weight.reshape(1, -1, 1, 1))
        return entry.normalize(x.flatten(0, -4), weight, bias, None, call).reshape(x.shape)

    def _with_own_forward(self, x: Tensor, call: Call) -> Tensor:
        """The call's output, for input on which the original's forward has not been examined."""
        x = x.relu() if call.activation == "relu_first" else x
        y = super().forward(x.movedim(call.channel_dim, 1)).movedim(1, call.channel_dim)
        return entry.dropout(activate(y, call.activation, call.negative_slope), call.dropout)


class FrozenNormThenActivation(FrozenNorm):
    """For timm's FrozenBatchNormAct2d."""

    _traced_method = "_normalize_and_activate"
    _normalize_and_activate = _normalize_and_activate

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy):
            return as_graph_node(self, FrozenNormThenActivation, x, {})
        return self._normalize_and_activate(x)


_TIMMS: dict[str, type] = {
    "BatchNormAct2d": NormThenActivation,
    "SyncBatchNormAct": NormThenActivation,
    "FrozenBatchNormAct2d": FrozenNormThenActivation,
}


def adapter_for(kind: type) -> type | None:
    """The class whose forward replaces that of `kind`, or None."""
    if "_original" in vars(kind):
        return None
    if kind.__module__.startswith("timm.") and kind.__qualname__ in _TIMMS:
        return _TIMMS[kind.__qualname__]
    return FrozenNorm if frozen.is_declared(kind) else None
