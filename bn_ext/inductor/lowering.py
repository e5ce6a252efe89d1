"""Has Inductor's code call the CPU kernels directly, on buffers that it lays out and reuses."""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.utils._pytree import tree_map_only

from .. import operators
from ..call import Call
from .kernel_call import KernelCall, Result


def _in_memory(tensor: Any) -> Any:
    tensor = ir.ExternKernel.realize_input(tensor)
    ir.as_storage_and_layout(tensor, freeze=True)
    return tensor


def _lay_out_like(tensor: Any, model: Any) -> None:
    """Decides the layout of a tensor, unless that is decided."""
    if tensor is None:
        return
    tensor.realize()
    if ir.is_storage_and_layout(tensor) and isinstance(tensor.get_layout(), ir.FlexibleLayout):
        order = ir.get_stride_order(_in_memory(model).get_stride(), V.graph.sizevars.shape_env)
        ir.as_storage_and_layout(tensor, freeze=True, stride_order=order)


def _keep_channels_last(node: Node) -> None:
    """Inductor would transpose what an activation saves of a channels-last output."""
    for user in node.users:
        if user.target is getitem or torch.Tag.pointwise in getattr(user.target, "tags", ()):
            V.graph.nodes_prefer_channels_last.add(user)
            _keep_channels_last(user)


def _call_forward(arguments: Sequence[Any], results: list[Result]) -> None:
    call = Call(*arguments[4:])
    updated = call[:3] if call.training else ()
    KernelCall("run_forward", (*arguments[:4], call, *results), results, updated)


def _call_backward(arguments: Sequence[Any], results: list[Result]) -> None:
    grad_output, needed, _, *rest = arguments
    # The kernels can write the input's gradient over the output's, which is still in cache.
    if needed[0]:
        results[0].donor = grad_output
    saved, gradients = operators.as_saved(*rest), operators.as_gradients(results, needed)
    KernelCall("run_backward", (saved, grad_output, gradients), results, updated=())


def _register(operator: Any, add_call: Callable[[Sequence[Any], list[Result]], None]) -> None:
    names = [argument.name for argument in operator._schema.arguments]

    @lowering.register_lowering(operator, type_promotion_kind=None)
    def lower(*arguments: Any) -> Any:
        named = dict(zip(names, arguments, strict=True))
        for name in ("residual", "grad_output"):
            _lay_out_like(named.get(name), named["input"])
        if V.graph.current_node in V.graph.nodes_prefer_channels_last:
            _keep_channels_last(V.graph.current_node)
        is_python = not (V.graph.cpp_wrapper or V.graph.fx_wrapper)
        if not is_python or named["input"].get_device().type != "cpu":
            return lowering.fallback_handler(operator, add_to_fallback_set=False)(*arguments)
        arguments = tree_map_only(ir.IRNode, _in_memory, arguments)
        with V.graph.fake_mode:
            examples = operator(*tree_map_only(ir.IRNode, ir.ir_node_to_tensor, arguments))
        results = [Result(example) for example in examples]
        add_call(arguments, results)
        return [ir.TensorBox.create(result) for result in results]


_register(operators.train_forward, _call_forward)
_register(operators.evaluate_forward, _call_forward)
_register(operators.backward, _call_backward)
