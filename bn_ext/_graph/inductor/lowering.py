"""Has Inductor's code call the CPU kernels directly, on buffers that it allocates and reuses."""

from collections.abc import Callable
from typing import Any

from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from bn_ext._graph.inductor import extension, layouts
from bn_ext._graph.inductor.kernel_call import Invocation, KernelCall, Result
from bn_ext._kernels.allocation import in_their_places
from bn_ext._ops import kernel_operators
from bn_ext._ops.registration import OPERANDS
from bn_ext._spec.call import BUFFERS, Call, has_buffers_to_update
from bn_ext._torch.state import map_only

Arguments = dict[str, Any]


def _operands_and_call(named: Arguments) -> tuple[list[Any], Call]:
    return [named[name] for name in OPERANDS], Call._make(named[name] for name in Call._fields)


def _call_forward(named: Arguments, results: list[Result]) -> None:
    operands, call = _operands_and_call(named)
    buffers = []
    if has_buffers_to_update(call):
        buffers = [named[name] for name in BUFFERS if named[name] is not None]
        function = "bn_ext._ops.recomputation.should_update"
        call = call._replace(update=Invocation(function, (buffers[0], call.update, True)))  # type: ignore[arg-type]
    KernelCall("forward_into", (*operands, call, *results, None), results, buffers)


def _call_backward(named: Arguments, results: list[Result]) -> None:
    operands, call = _operands_and_call(named)
    # The kernels can write the input's gradient over the output's, which is still in cache.
    if named["needed"][0]:
        results[0].donor = named["grad_output"]
    given = *operands, call, named["statistics"], named["grad_output"]
    gradients = in_their_places(results, named["needed"])
    KernelCall("backward_into", (*given, *gradients, named["gradient_sums"]), results, updated=())


def _register(operator: Any, add_call: Callable[[Arguments, list[Result]], None]) -> None:
    names = [argument.name for argument in operator._schema.arguments]

    @lowering.register_lowering(operator, type_promotion_kind=None)
    def lower(*given: Any) -> Any:
        named = dict(zip(names, given, strict=True))
        for name in ("residual", "grad_output"):
            if named.get(name) is not None:
                layouts.lay_out_like(named[name], named["input"])
        layouts.keep_channels_last(V.graph.current_node)
        may_call = extension.MAY_CALL_DIRECTLY and not (V.graph.cpp_wrapper or V.graph.fx_wrapper)
        # Only the operator keeps the running statistics for a checkpoint's second pass.
        needs_operator = operator is kernel_operators.train_forward and (
            named["allow_single_element"] or named["renorm"] is not None
        )
        if not may_call or needs_operator or named["input"].get_device().type != "cpu":
            return lowering.fallback_handler(operator, add_to_fallback_set=False)(*given)
        named = map_only(ir.IRNode, layouts.in_memory, named)
        with V.graph.fake_mode:
            examples = operator(*map_only(ir.IRNode, ir.ir_node_to_tensor, [*named.values()]))
        results = [Result(example) for example in examples]
        add_call(named, results)
        return [ir.TensorBox.create(result) for result in results]


_register(kernel_operators.train_forward, _call_forward)
_register(kernel_operators.evaluate_forward, _call_forward)
_register(kernel_operators.gradients, _call_backward)
