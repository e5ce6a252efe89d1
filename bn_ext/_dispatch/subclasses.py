"""Runs a tensor subclass with ordinary storage, such as MONAI's MetaTensor, on the kernels.

Its `__torch_function__` is given the call of `F.batch_norm` that stock would make. When it passes
that call on, the kernels take it.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from bn_ext._kernels.obstacles import PLAIN_TYPES, obstacle
from bn_ext._reference import stock
from bn_ext._spec.call import BUFFERS, Call, is_plain
from bn_ext._torch import modes

_NAMES = ("running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")


def _plain(value: Any) -> Any:
    is_subclass = isinstance(value, Tensor) and type(value) not in PLAIN_TYPES
    return value.as_subclass(Tensor) if is_subclass else value


def _has_ordinary_storage(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def can_unwrap(input: Tensor, weight: Any, bias: Any, residual: Any, call: Call, _: Any) -> bool:
    """Whether the kernels could take the call, if only the input's class were `Tensor`."""
    like_input = [each for each in (residual, call.mask, call.lengths) if each is not None]
    return (
        _has_ordinary_storage(input)
        and all(type(each) in (type(input), *PLAIN_TYPES) for each in like_input)
        and obstacle(_plain(input), weight, bias, *(getattr(call, name) for name in BUFFERS))
        is None
    )


def run_unwrapped(
    run: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    group: Any,
) -> Tensor:
    """`run` normalizes plain tensors."""
    kind, residual = type(input), _plain(residual)
    call = call._replace(mask=_plain(call.mask), lengths=_plain(call.lengths))
    # A Parameter's is the function that turns the protocol off.
    if kind.__torch_function__ is nn.Parameter.__torch_function__:
        return run(_plain(input), weight, bias, residual, call, group)

    stocks = dict(zip(_NAMES, stock.arguments_of(input, weight, bias, call), strict=True))
    outputs: list[Tensor] = []

    def passed_on(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        given = dict(zip(_NAMES, args, strict=False)) | kwargs
        if outputs or any(given.get(name) is not value for name, value in stocks.items()):
            return F.batch_norm(x, *args, **kwargs)
        outputs.append(run(_plain(x), weight, bias, residual, call, group))
        return outputs[0]

    # As `F.batch_norm` itself hands them over.
    args = input, stocks["running_mean"], stocks["running_var"]
    kwargs = {name: stocks[name] for name in _NAMES[2:]}
    with modes.Intercepting(F.batch_norm, passed_on):
        output = kind.__torch_function__(F.batch_norm, (kind,), args, kwargs)
    if outputs:
        return output
    if output is NotImplemented:
        raise TypeError(f"{kind.__name__} has no implementation of batch_norm")
    if group is not None or not is_plain(residual, call):
        raise TypeError(f"{kind.__name__} has a batch norm of its own, without bn_ext's options")
    if call.update and call.num_batches_tracked is not None:
        call.num_batches_tracked.add_(1)
    return output
