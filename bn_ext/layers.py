"""The layers. Pickles name this module, so its classes stay here."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.jit import is_scripting

from bn_ext import _collectives as collectives
from bn_ext import _interop as tools
from bn_ext import _kernels
from bn_ext._dispatch.arguments import as_mask
from bn_ext._dispatch.route import run
from bn_ext._module.options import WithOptions, watched
from bn_ext._module.tracing import as_graph_node, renamed
from bn_ext._reference import formula, stock
from bn_ext._spec import checks
from bn_ext._spec.activations import Fused
from bn_ext._spec.call import Call, check_options, takes_options
from bn_ext._torch.modules import StockBatchNorm, buffers_of

_STATISTICS = ("running_mean", "running_var")


class FusedBatchNorm(WithOptions, StockBatchNorm):
    """What all the layers share. Each also derives from the stock class that it replaces."""

    __constants__ = [*StockBatchNorm.__constants__, "_is_like_stock", "_has_peers"]  # noqa: RUF012
    __jit_unused_properties__ = ["num_features", "eps", "_is_like_stock", "_has_peers"]  # noqa: RUF012
    _traced_method = "_normalize"

    num_features = watched("num_features")
    eps = watched("eps")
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
        lengths: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Returns `activation(batch_norm(input) + residual)`, with 0 wherever there is padding.

        Args:
            input: of shape (N, C, *), or (N, *, C) with `channel_dim=-1`. It may be jagged.
            mask: bool or integer, and nonzero where the input is valid. Its shape is (N, *), or
                one that broadcasts to the input with a single channel.
            lengths: in place of a mask, the valid prefix of each sequence, as N integers.
            residual: like the input.
        """
        if is_scripting():
            return self._normalize_scripted(input, mask, lengths, residual)
        else:
            if isinstance(input, Proxy):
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
    ) -> Tensor:
        """`fused` is an activation for this call alone, from the module that holds the layer."""
        self._check_input_dim(input)
        if not is_dynamo_compiling():
            output = _kernels.module.try_layer(self, input, mask, lengths, residual, fused)
            if output is not None:
                return output
        return self._route(input, mask, lengths, residual, fused, None)

    def _route(
        self, input: Tensor, mask: Any, lengths: Any, residual: Any, fused: Any, group: Any
    ) -> Tensor:
        call = self._call(mask, lengths)
        if fused is not None:
            call = call._replace(activation=fused[0], negative_slope=fused[1])
        return run(input, self.weight, self.bias, residual, call, group)

    _stock_forward = renamed(StockBatchNorm.forward, "_stock_forward")

    @property
    def _has_peers(self) -> bool:
        return False

    @property
    def _is_like_stock(self) -> bool:
        dtypes = {each.dtype for each in (self.weight, self.running_mean) if each is not None}
        return len(dtypes) < 2 and not self.options_beyond_stock()

    def _normalize_scripted(
        self, input: Tensor, mask: Tensor | None, lengths: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        if self._has_peers and self.training:
            raise RuntimeError("TorchScript cannot synchronize a SyncBatchNorm, so it cannot train")
        if self._is_like_stock and mask is None and lengths is None and residual is None:
            return self._stock_forward(input)
        self._check_input_dim(input)
        if mask is not None:
            mask = as_mask(mask, input, Call(*self._option_values).channel_dim)
        call = self._call(mask, lengths)
        checks.check_length_range(input, call)
        as_stock = stock.can_express(call)
        return formula.batch_norm(input, self.weight, self.bias, residual, call, as_stock)

    def _call(self, mask: Tensor | None, lengths: Tensor | None) -> Call:
        trains = self.training and not Call(*self._option_values).frozen
        mean, var = self.running_mean, self.running_var
        counter: Tensor | None = None
        if trains:
            counter = self.num_batches_tracked
        return Call(  # type: ignore[misc]
            *self._option_values,
            running_mean=mean,
            running_var=var,
            num_batches_tracked=counter,
            mask=mask,
            lengths=lengths,
            training=trains or (mean is None and var is None),
            update=trains and self.track_running_stats,
            momentum=self.momentum,
            eps=self.eps,
        )

    def _check_options(self, options: dict[str, Any]) -> None:
        check_options(options)
        for name in ("frozen", "renorm"):
            if options.get(name) and self.running_mean is None:
                raise ValueError(f"{name} needs track_running_stats=True")

    def reset_running_stats(self) -> None:
        # swa_utils.update_bn resets and then relies on updates, which a frozen layer never makes.
        if "frozen" not in self._changed_options():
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

    # The running statistics stay in at least float32. In half precision a variance overflows, and
    # a small update is rounded away.

    def _widen_running_statistics(self, originals: dict[str, Any] | None = None) -> None:
        buffers = buffers_of(self)
        for name in _STATISTICS:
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

    def _narrow_running_statistics(self) -> None:
        buffers_of(self).update(self._narrowed_running_statistics())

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

    # A tool walks the modules before it looks a class up, and may have been imported after us.

    def named_modules(self, *arguments: Any, **keywords: Any) -> Iterator[tuple[str, nn.Module]]:
        self._enter_in_tables()
        return super().named_modules(*arguments, **keywords)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        self._enter_in_tables()
        return super().named_children()

    def _enter_in_tables(self) -> None:
        if not is_dynamo_compiling():
            kind = type(self)
            tools.enter_in_tables(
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

    def _normalize(
        self,
        input: Tensor,
        mask: Tensor | None = None,
        lengths: Tensor | Sequence[int] | None = None,
        residual: Tensor | None = None,
        fused: Fused | None = None,
    ) -> Tensor:
        if (group := self._group()) is None:
            return FusedBatchNorm._normalize(self, input, mask, lengths, residual, fused)
        self._check_input_dim(input)
        return self._route(input, mask, lengths, residual, fused, group)

    @property
    def _has_peers(self) -> bool:
        is_frozen = Call(*self._option_values).frozen
        return not is_frozen and collectives.active_group(self.process_group) is not None

    def _group(self) -> Any:
        trains = self.training and not Call(*self._option_values).frozen
        return collectives.active_group(self.process_group) if trains else None

    def named_modules(self, *arguments: Any, **keywords: Any) -> Iterator[tuple[str, nn.Module]]:
        # That check is for stock's layer, which has no CPU kernels.
        if not is_dynamo_compiling() and tools.is_asked_by_ddps_device_check():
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
