"""The layers. Pickles name this module, so its classes stay here."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from bn_ext import _collectives, _interop, _kernels
from bn_ext._dispatch.entry import normalize
from bn_ext._module.options import WithOptions, watched
from bn_ext._module.plain import record_plain
from bn_ext._module.statistics import WideStatistics
from bn_ext._module.tracing import as_graph_node
from bn_ext._ops.autograd import differentiate
from bn_ext._spec.activations import Fused
from bn_ext._spec.call import Call, check_options, new_call, takes_options
from bn_ext._torch import compiler, modes
from bn_ext._torch.modules import StockBatchNorm


class FusedBatchNorm(WithOptions, WideStatistics, StockBatchNorm):
    """What all the layers share. Each also derives from the stock class that it replaces."""

    _traced_method = "_normalize"
    _may_synchronize = False

    num_features = watched("num_features")
    # The native module tells by the second name whether a subclass has replaced the property.
    eps = _watched_eps = watched("eps")
    weight_init = "ones"

    @takes_options
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        weight_init: str = "ones",
        **options: Any,
    ) -> None:
        if weight_init not in ("ones", "uniform"):
            raise ValueError(f"weight_init must be 'ones' or 'uniform', not {weight_init!r}")
        if weight_init != "ones":
            # Stock's constructor ends in reset_parameters, which reads this.
            self.weight_init = weight_init
        StockBatchNorm.__init__(
            self, num_features, eps, momentum, affine, track_running_stats, device, dtype
        )
        if not bias:
            self.register_parameter("bias", None)
        self._set_options(options)
        self._widen_running_statistics()

    def forward(
        self,
        input: Tensor,
        mask: Tensor | None = None,
        lengths: Tensor | Sequence[int] | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Returns `dropout(activation(batch_norm(input) + residual))`, with 0 for padding.

        Args:
            input: of shape (N, C, *), or (N, *, C) with `channel_dim=-1`. It may be jagged.
            mask: bool or integer, and nonzero where the input is valid. Its shape is (N, *), or
                one that broadcasts to the input with a single channel.
            lengths: in place of a mask, the valid prefix of each sequence, as N integers.
            residual: like the input.
        """
        if is_dynamo_compiling():
            is_plain = mask is None and lengths is None and residual is None
            if is_plain and (output := record_plain(self, input)) is not None:
                return output
        elif isinstance(input, Proxy):
            extras = {"mask": mask, "lengths": lengths, "residual": residual}
            return as_graph_node(self, FusedBatchNorm, input, extras)
        return self._normalize(input, mask, lengths, residual)

    def _normalize(
        self,
        input: Tensor,
        mask: Tensor | None = None,
        lengths: Tensor | Sequence[int] | None = None,
        residual: Tensor | None = None,
        fused: Fused | None = None,
        dropout: float | None = None,
    ) -> Tensor:
        """`forward`, with a container's `fused` activation and `dropout` for this call alone."""
        self._check_input_dim(input)
        group = self._group() if self._may_synchronize else None
        # The first step of `route`, taken here because reading a layer is slow in Python.
        if group is None and not is_dynamo_compiling():
            output = _kernels.module.try_layer(
                self, input, mask, lengths, residual, fused, dropout, differentiate
            )
            if output is not None:
                return output
        if modes.is_exporting() and not is_dynamo_compiling() and type(self) in STOCK_CLASSES:
            compiler.export_module_as(STOCK_CLASSES[type(self)])
        call = self._call(mask, lengths, fused, dropout)
        return normalize(input, self.weight, self.bias, residual, call, group)

    def _call(self, mask: Any, lengths: Any, fused: Fused | None, dropout: float | None) -> Call:
        trains = self.training and not self._is_frozen()
        # In stock's order, which becomes that of an exported graph's inputs.
        counter = self.num_batches_tracked if trains else None
        mean, var = self.running_mean, self.running_var
        return new_call(
            self._options_in_force(fused, dropout),
            running_mean=mean,
            running_var=var,
            num_batches_tracked=counter,
            pool=self._pooled_moments if trains else None,
            mask=mask,
            lengths=lengths,
            training=trains or (mean is None and var is None),
            update=trains and self.track_running_stats,
            momentum=self.momentum,
            eps=self.eps,
        )

    def _group(self) -> Any:
        """The process group that this call synchronizes over, or None."""
        if not self.training or self._is_frozen():
            return None
        return _collectives.active_group(self.process_group)

    def _check_options(self, options: dict[str, Any]) -> None:
        check_options(options)
        for name in ("frozen", "renorm"):
            if options.get(name) and self.running_mean is None:
                raise ValueError(f"{name} needs track_running_stats=True")

    def reset_running_stats(self) -> None:
        # swa_utils.update_bn resets and then relies on updates, which a frozen layer never makes.
        if not self._is_frozen():
            StockBatchNorm.reset_running_stats(self)

    def reset_parameters(self) -> None:
        StockBatchNorm.reset_running_stats(self)
        if self.weight is not None:
            (nn.init.uniform_ if self.weight_init == "uniform" else nn.init.ones_)(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        text = StockBatchNorm.extra_repr(self)
        if self.affine and self.bias is None and "bias=" not in text:
            text += ", bias=False"
        if self.weight_init == "uniform":
            text += ", weight_init='uniform'"
        changed = self._changed_options().items()
        return ", ".join([text, *(f"{name}={value!r}" for name, value in changed)])

    # A tool walks the modules before it looks a class up, and may have been imported after us.

    def named_modules(self, *arguments: Any, **keywords: Any) -> Iterator[tuple[str, nn.Module]]:
        self._enter_in_tables()
        if not is_dynamo_compiling() and self._is_frozen():
            _interop.check_reader(self)
        return super().named_modules(*arguments, **keywords)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        self._enter_in_tables()
        return super().named_children()

    def _enter_in_tables(self) -> None:
        if not is_dynamo_compiling():
            kind = type(self)
            _interop.enter_in_tables(
                kind, vars(kind).get("_original") or STOCK_CLASSES.get(kind, kind)
            )


class BatchNorm1d(FusedBatchNorm, nn.BatchNorm1d):
    """`nn.BatchNorm1d` on fused kernels, for input of shape (N, C) or (N, C, L).

    It computes `(input - mean) / sqrt(variance + eps) * weight + bias` for each channel. Training
    takes the mean and the biased variance from the batch, and evaluation from running estimates.

    Args:
        num_features, eps, momentum, affine, track_running_stats, device, dtype: as in stock.
        bias: False leaves out the bias and keeps the weight.
        weight_init: "ones", or "uniform" for U(0, 1).
        activation: "relu", "relu6", "leaky_relu", "silu", "gelu", "hardswish", "elu" or "mish"
            follows the norm. "relu_first" is a ReLU on the input.
        negative_slope: of "leaky_relu".
        channel_dim: -1 for (N, L, C) input and output.
        ghost_batch_size: in training, normalize pieces of at most this many samples in turn.
        allow_single_element: normalize a training batch of one value with the running statistics.
        renorm: (r_max, d_max) for batch renormalization. Training moves the batch's statistics
            towards the running ones, by at most these limits. Set the attribute to change them.
        frozen: always use the running statistics, and never update them.
        dropout: in training mode, the probability of zeroing an element of the output.

    Example:
        >>> layer = bn_ext.BatchNorm1d(64, activation="relu")
        >>> layer(torch.randn(3, 64, 100), lengths=[100, 60, 25]).shape
        torch.Size([3, 64, 100])
    """


class BatchNorm2d(FusedBatchNorm, nn.BatchNorm2d):
    """`nn.BatchNorm2d` on fused kernels, for input of shape (N, C, H, W).

    Args: as for `bn_ext.BatchNorm1d`.

    Example:
        >>> x = torch.randn(2, 16, 8, 8)
        >>> bn_ext.BatchNorm2d(16, activation="relu")(x, residual=x).shape
        torch.Size([2, 16, 8, 8])
    """


class BatchNorm3d(FusedBatchNorm, nn.BatchNorm3d):
    """`nn.BatchNorm3d` on fused kernels, for input of shape (N, C, D, H, W).

    Args: as for `bn_ext.BatchNorm1d`.

    Example:
        >>> bn_ext.BatchNorm3d(16)(torch.randn(2, 16, 4, 8, 8)).shape
        torch.Size([2, 16, 4, 8, 8])
    """


class _LazyBatchNorm(nn.modules.lazy.LazyModuleMixin, FusedBatchNorm):
    """Learns `num_features` from its first input, and then becomes `cls_to_become`."""

    @takes_options
    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        weight_init: str = "ones",
        **options: Any,
    ) -> None:
        arguments = 0, eps, momentum, affine, track_running_stats, device, dtype
        keywords = {"bias": bias, "weight_init": weight_init, **options}
        nn.modules.lazy.LazyModuleMixin.__init__(self, *arguments, **keywords)
        for name, kind in (
            ("weight", nn.UninitializedParameter),
            ("bias", nn.UninitializedParameter),
            ("running_mean", nn.UninitializedBuffer),
            ("running_var", nn.UninitializedBuffer),
        ):
            if (empty := getattr(self, name)) is not None:
                setattr(self, name, kind(device=empty.device, dtype=empty.dtype))  # type: ignore[call-arg]

    def reset_parameters(self) -> None:
        if not self.has_uninitialized_params():  # type: ignore[misc]
            FusedBatchNorm.reset_parameters(self)

    def initialize_parameters(self, input: Tensor, *_: Any, **__: Any) -> None:  # type: ignore[override]
        self._check_input_dim(input)
        self.num_features = input.shape[Call(*self._option_values).channel_dim]
        if not self.has_uninitialized_params():  # type: ignore[misc]
            return
        for tensor in (self.weight, self.bias, self.running_mean, self.running_var):
            if tensor is not None and nn.parameter.is_lazy(tensor):
                tensor.materialize((self.num_features,))
        self.reset_parameters()


class LazyBatchNorm1d(_LazyBatchNorm, nn.LazyBatchNorm1d):  # type: ignore[misc]
    """`bn_ext.BatchNorm1d` that takes `num_features` from its first (N, C) or (N, C, L) input.

    Args: the others of `bn_ext.BatchNorm1d`.

    Example:
        >>> bn_ext.LazyBatchNorm1d()(torch.randn(32, 8)).shape
        torch.Size([32, 8])
    """

    cls_to_become = BatchNorm1d


class LazyBatchNorm2d(_LazyBatchNorm, nn.LazyBatchNorm2d):  # type: ignore[misc]
    """`bn_ext.BatchNorm2d` that takes `num_features` from its first (N, C, H, W) input.

    Args: the others of `bn_ext.BatchNorm1d`.

    Example:
        >>> bn_ext.LazyBatchNorm2d()(torch.randn(2, 8, 4, 4)).shape
        torch.Size([2, 8, 4, 4])
    """

    cls_to_become = BatchNorm2d


class LazyBatchNorm3d(_LazyBatchNorm, nn.LazyBatchNorm3d):  # type: ignore[misc]
    """`bn_ext.BatchNorm3d` that takes `num_features` from its first (N, C, D, H, W) input.

    Args: the others of `bn_ext.BatchNorm1d`.

    Example:
        >>> bn_ext.LazyBatchNorm3d()(torch.randn(2, 8, 4, 4, 4)).shape
        torch.Size([2, 8, 4, 4, 4])
    """

    cls_to_become = BatchNorm3d


class SyncBatchNorm(FusedBatchNorm, nn.SyncBatchNorm):
    """Batch norm whose training statistics are those of the batches of all ranks together.

    The input has shape (N, C, *), where N may differ between the ranks. It runs on CPUs too.

    Args:
        process_group: the ranks to synchronize over. None is all of them.
        The others: as for `bn_ext.BatchNorm1d`, except that `ghost_batch_size` must be None.

    Example:
        >>> bn_ext.SyncBatchNorm(8)(torch.randn(32, 8)).shape
        torch.Size([32, 8])
    """

    _may_synchronize = True

    @takes_options
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        weight_init: str = "ones",
        **options: Any,
    ) -> None:
        arguments = num_features, eps, momentum, affine, track_running_stats, device, dtype
        FusedBatchNorm.__init__(self, *arguments, bias=bias, weight_init=weight_init, **options)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    def _check_options(self, options: dict[str, Any]) -> None:
        FusedBatchNorm._check_options(self, options)
        if options.get("ghost_batch_size") is not None:
            raise ValueError("ghost batches are local to a process, so they cannot be synchronized")

    def named_modules(self, *arguments: Any, **keywords: Any) -> Iterator[tuple[str, nn.Module]]:
        # That check is for stock's layer, which has no CPU kernels.
        if not is_dynamo_compiling() and _interop.is_asked_by_ddps_device_check():
            return iter(())
        return super().named_modules(*arguments, **keywords)


# Each of our classes, and the one that it replaces.
STOCK_CLASSES: dict[type, type] = {
    BatchNorm1d: nn.BatchNorm1d,
    BatchNorm2d: nn.BatchNorm2d,
    BatchNorm3d: nn.BatchNorm3d,
    LazyBatchNorm1d: nn.LazyBatchNorm1d,
    LazyBatchNorm2d: nn.LazyBatchNorm2d,
    LazyBatchNorm3d: nn.LazyBatchNorm3d,
    SyncBatchNorm: nn.SyncBatchNorm,
}
