"""The layers. Pickles name this module, so its classes stay here."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy
from torch.jit import is_scripting

from . import checks, collectives, reference
from .call import Call
from .dispatch import (
    StockBatchNorm,
    has_call_hooks,
    is_called_by_stock_sync_converter,
    layer_tensors,
)
from .functional import as_lengths, run

EXTRAS: dict[str, Any] = {
    "weight_init": "ones",
    "activation": None,
    "negative_slope": 0.01,
    "channel_dim": 1,
    "ghost_batch_size": None,
    "allow_single_element": False,
    "frozen": False,
}


class FusedBatchNorm(StockBatchNorm):
    """What all the layers share. Each also derives from the stock class that it replaces."""

    __constants__ = [*StockBatchNorm.__constants__, *EXTRAS]  # noqa: RUF012

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        weight_init: str = "ones",
        activation: str | None = None,
        negative_slope: float = 0.01,
        channel_dim: int = 1,
        ghost_batch_size: int | None = None,
        allow_single_element: bool = False,
        frozen: bool = False,
    ) -> None:
        checks.check_options(activation, channel_dim, ghost_batch_size)
        if weight_init not in ("ones", "uniform"):
            raise ValueError(f"weight_init must be 'ones' or 'uniform', not {weight_init!r}")
        if frozen and not track_running_stats:
            raise ValueError("frozen=True needs track_running_stats=True")
        # Stock's constructor ends in reset_parameters, which reads these.
        self.weight_init = weight_init
        self.activation = activation
        self.negative_slope = float(negative_slope)
        self.channel_dim = channel_dim
        self.ghost_batch_size = ghost_batch_size
        self.allow_single_element = allow_single_element
        self.frozen = frozen
        StockBatchNorm.__init__(
            self, num_features, eps, momentum, affine, track_running_stats, device, dtype
        )
        if not bias:
            self.register_parameter("bias", None)

    def reset_running_stats(self) -> None:
        # swa_utils.update_bn resets and then relies on updates, which a frozen layer never makes.
        if not self.frozen:
            StockBatchNorm.reset_running_stats(self)

    def reset_parameters(self) -> None:
        StockBatchNorm.reset_running_stats(self)
        if self.weight is not None:
            (nn.init.uniform_ if self.weight_init == "uniform" else nn.init.ones_)(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def options_beyond_stock(self) -> dict[str, Any]:
        """The extras in use that change what the layer computes."""
        options = {
            name: getattr(self, name) for name in EXTRAS.keys() - {"weight_init", "negative_slope"}
        }
        return {name: value for name, value in sorted(options.items()) if value != EXTRAS[name]}

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        # Trainers call stock's converter unasked, and this is its only call into the old layer.
        if is_called_by_stock_sync_converter() and (lost := self.options_beyond_stock()):
            raise ValueError(
                f"nn.SyncBatchNorm.convert_sync_batchnorm would drop {lost}: "
                "use bn_ext.convert(model, sync=True) in its place"
            )
        return StockBatchNorm.named_children(self)

    def extra_repr(self) -> str:
        stock = StockBatchNorm.extra_repr(self)
        changed = [name for name, default in EXTRAS.items() if getattr(self, name) != default]
        if self.affine and self.bias is None and "bias=" not in stock:
            stock += ", bias=False"
        return ", ".join([stock, *(f"{name}={getattr(self, name)!r}" for name in changed)])

    def forward(
        self,
        input: Tensor,
        mask: Tensor | None = None,
        lengths: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Returns `activation(batch_norm(input) + residual)`, with 0 wherever there is padding.

        `mask` is True where valid, and has the input's shape without the channel dimension.
        `lengths` gives the valid prefix of each sequence instead.
        """
        if is_scripting():
            self._check_input_dim(input)
            call = self._call(
                self.running_mean, self.running_var, self.num_batches_tracked, mask, lengths
            )
            return reference.batch_norm(input, self.weight, self.bias, residual, call, True, True)
        else:
            if isinstance(input, Proxy):
                return self._as_graph_node(input, mask=mask, lengths=lengths, residual=residual)
            self._check_input_dim(input)
            weight, bias, running_mean, running_var, counter = layer_tensors(self)
            if lengths is not None:
                lengths = as_lengths(lengths, input)
            call = self._call(running_mean, running_var, counter, mask, lengths)
            return run(input, weight, bias, residual, call, self._group(call))

    def _call(
        self,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        counter: Tensor | None,
        mask: Tensor | None,
        lengths: Tensor | None,
    ) -> Call:
        training = self.training and not self.frozen
        if not training:
            counter = None
            training = running_mean is None and running_var is None
        elif not self.track_running_stats:
            running_mean, running_var, counter = None, None, None
        return Call(
            running_mean,
            running_var,
            counter,
            mask,
            lengths,
            training,
            self.momentum,
            self.eps,
            self.activation,
            self.negative_slope,
            self.channel_dim,
            self.ghost_batch_size,
            self.allow_single_element,
        )

    def _group(self, call: Call) -> Any:
        return None

    def _as_graph_node(self, input: Any, **extras: Any) -> Any:
        """Makes the layer a leaf of `fx.symbolic_trace`, as stock's is."""
        tracer, path = input.tracer, input.tracer.path_of_module(self)
        given = {name: value for name, value in extras.items() if value is not None}
        if not has_call_hooks(self):
            return tracer.create_proxy("call_module", path, (input,), given)
        # The tracer has recorded the hooks already, and must not run them a second time.
        layer = tracer.create_proxy("get_attr", path, (), {})
        return tracer.create_proxy("call_method", "forward", (layer, input), given)


class BatchNorm1d(FusedBatchNorm, nn.BatchNorm1d):
    """`nn.BatchNorm1d` on fused kernels, for (N, C) or (N, C, L) input.

    It takes stock's arguments, and by keyword:

    - `weight_init`: "ones", or "uniform" for U(0, 1).
    - `activation`: "relu", "relu6", "leaky_relu" (with `negative_slope`), "silu" or "gelu".
      "relu_first" is a ReLU on the input instead.
    - `channel_dim`: -1 for (N, L, C) input and output.
    - `ghost_batch_size`: in training, normalize pieces of at most this many samples in turn.
    - `allow_single_element`: normalize a training batch of one value with the running statistics.
    - `frozen`: always use the running statistics, and never update them.
    """


class BatchNorm2d(FusedBatchNorm, nn.BatchNorm2d):
    """`nn.BatchNorm2d` on fused kernels, with the extras of `bn_ext.BatchNorm1d`."""


class BatchNorm3d(FusedBatchNorm, nn.BatchNorm3d):
    """`nn.BatchNorm3d` on fused kernels, with the extras of `bn_ext.BatchNorm1d`."""


class _LazyBatchNorm(nn.modules.lazy.LazyModuleMixin, FusedBatchNorm):
    """Learns `num_features` from its first input, and then becomes `cls_to_become`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        nn.modules.lazy.LazyModuleMixin.__init__(self, 0, *arguments, **options)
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
        self.num_features = input.shape[self.channel_dim]
        if not self.has_uninitialized_params():  # type: ignore[misc]
            return
        for tensor in (self.weight, self.bias, self.running_mean, self.running_var):
            if tensor is not None and nn.parameter.is_lazy(tensor):
                tensor.materialize((self.num_features,))
        self.reset_parameters()


class LazyBatchNorm1d(_LazyBatchNorm, nn.LazyBatchNorm1d):  # type: ignore[misc]
    """`bn_ext.BatchNorm1d` without the `num_features` argument."""

    cls_to_become = BatchNorm1d


class LazyBatchNorm2d(_LazyBatchNorm, nn.LazyBatchNorm2d):  # type: ignore[misc]
    """`bn_ext.BatchNorm2d` without the `num_features` argument."""

    cls_to_become = BatchNorm2d


class LazyBatchNorm3d(_LazyBatchNorm, nn.LazyBatchNorm3d):  # type: ignore[misc]
    """`bn_ext.BatchNorm3d` without the `num_features` argument."""

    cls_to_become = BatchNorm3d


# Not derived from nn.SyncBatchNorm, which DistributedDataParallel refuses on the CPU.
class SyncBatchNorm(FusedBatchNorm):
    """Batch norm whose training statistics are those of the batches of all ranks together.

    It takes the arguments of `nn.SyncBatchNorm`, and the extras of `bn_ext.BatchNorm1d` except
    `ghost_batch_size`.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        **extras: Any,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **extras
        )
        self.process_group = process_group
        checks.check_synchronizable(self.ghost_batch_size)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    def _group(self, call: Call) -> Any:
        checks.check_synchronizable(call.ghost_batch_size)
        synchronizes = self.training and call.training
        return collectives.active_group(self.process_group) if synchronizes else None
