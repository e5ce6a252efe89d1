"""Has Inductor's code call the CPU kernels directly, on buffers that it allocates and reuses.

It goes past `kernels` too, which would cost a small model two percent of its step.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_map_only

from .. import kernels, operators
from ..call import Call
from . import layouts
from .kernel_call import KernelCall, Result, Source

_LIKE_THE_INPUT = ("residual", "grad_output")


def _call_forward(arguments: Sequence[Any], results: list[Result]) -> None:
    call = Call(*arguments[4:])
    update = call.training and Source("not bn_ext.dispatch.is_recomputing()")
    buffers = call[:3] if call.training else ()
    KernelCall("forward", (*arguments[:4], call, *results, None, update), results, buffers)


def _call_backward(arguments: Sequence[Any], results: list[Result]) -> None:
    grad_output, needed, _, *rest = arguments
    # The kernels can write the input's gradient over the output's, which is still in cache.
    if needed[0]:
        results[0].donor = grad_output
    saved, gradients = operators.as_saved(*rest), kernels.as_gradients(results, needed)
    KernelCall("backward", (*saved, grad_output, *gradients, None), results, updated=())


def _as_the_kernels_take_them(named: dict[str, Any]) -> list[Any]:
    named = tree_map_only(ir.IRNode, layouts.in_memory, named)
    spatial = slice(2, None) if named["channel_dim"] == 1 else slice(1, -1)
    for name in ("input", *_LIKE_THE_INPUT, "mask"):
        if named.get(name) is not None:
            named[name] = layouts.walkable(
                named[name], slice(1, None) if name == "mask" else spatial
            )
    return list(named.values())


def _register(operator: Any, add_call: Callable[[Sequence[Any], list[Result]], None]) -> None:
    names = [argument.name for argument in operator._schema.arguments]

    @lowering.register_lowering(operator, type_promotion_kind=None)
    def lower(*given: Any) -> Any:
        named = dict(zip(names, given, strict=True))
        for name in _LIKE_THE_INPUT:
            if named.get(name) is not None:
                layouts.lay_out_like(named[name], named["input"])
        layouts.keep_channels_last(V.graph.current_node)
        is_python = not (V.graph.cpp_wrapper or V.graph.fx_wrapper)
        if not is_python or named["input"].get_device().type != "cpu":
            return lowering.fallback_handler(operator, add_to_fallback_set=False)(*given)
        arguments = _as_the_kernels_take_them(named)
        with V.graph.fake_mode:
            examples = operator(*tree_map_only(ir.IRNode, ir.ir_node_to_tensor, arguments))
        results = [Result(example) for example in examples]
        add_call(arguments, results)
        return [ir.TensorBox.create(result) for result in results]


_register(operators.train_forward, _call_forward)
_register(operators.evaluate_forward, _call_forward)
_register(operators.backward, _call_backward)
