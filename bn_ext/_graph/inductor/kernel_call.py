"""A direct call to the kernels, as a node of Inductor's intermediate representation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch._inductor import ir
from torch._inductor.codegen.wrapper import can_match_buffer_size
from torch._inductor.virtualized import V

from bn_ext._torch.state import flatten


class Invocation(NamedTuple):
    """An argument that the generated code gets by calling a function."""

    function: str
    arguments: tuple[Any, ...]


# Inductor accepts only a few base classes for a tensor in memory. A Result is no kernel itself.
class Result(ir.InputsKernel):
    """A tensor like `example` for a call to fill, in the memory of `donor` if that is spare."""

    call: "KernelCall"
    donor: Any = None

    def __init__(self, example: Tensor) -> None:
        super().__init__(name=None, layout=ir.FallbackKernel.tensor_to_layout(example), inputs=[])
        self.name = V.graph.register_buffer(self)

    def get_defining_op(self) -> "KernelCall":
        return self.call

    def get_operation_name(self) -> str:
        return self.call.get_operation_name()


class KernelCall(ir.ExternKernel):
    """A `function` of the native module. It fills the `results`, and alters the `updated`."""

    def __init__(
        self, function: str, arguments: Sequence[Any], results: list[Result], updated: Sequence[Any]
    ) -> None:
        self.function, self.arguments, self.results = function, arguments, results
        read = [each for each in _tensors_in(arguments) if all(each is not own for own in results)]
        nothing = ir.NoneLayout(device=read[0].get_device())
        super().__init__(None, nothing, self.unwrap_storage(read))
        self.name = V.graph.register_buffer(self)
        self.mutation_outputs = [
            ir.MutationOutput(nothing, each, self) for each in _tensors_in(updated)
        ]
        for result in results:
            result.call = self
        V.graph.register_operation(self)

    def get_outputs(self) -> list[Any]:
        return [self, *self.results, *self.mutation_outputs]

    def codegen(self, wrapper: Any) -> None:
        arguments = self.arguments
        for result in self.results:
            # The kernels fill it even if nothing reads it.
            V.graph.removed_buffers.discard(result.get_name())
            if spare := self._spare_memory(result, wrapper):
                wrapper.codegen_inplace_reuse(spare, result)
                arguments = [result if each is result.donor else each for each in arguments]
            else:
                wrapper.codegen_allocation(result)
        wrapper.add_import_once("import bn_ext")
        wrapper.writeline(f"bn_ext._kernels.module.{self.function}{_source(tuple(arguments))}")

    def _spare_memory(self, result: Result, wrapper: Any) -> Any:
        """The donor's buffer, if it would be recycled after this call, and lies as the result."""
        if result.donor is None:
            return None
        name, scheduler = result.donor.get_name(), V.graph.scheduler
        scheduled = scheduler.name_to_buf.get(name)
        if scheduled is None or name not in scheduler.buffer_names_to_free:
            return None
        buffer = scheduled.node
        is_spare = (
            scheduled.can_free()
            and wrapper.can_reuse(buffer)
            and isinstance(buffer.layout, ir.FixedLayout)
            and not buffer.get_inputs_that_alias_output()
            and [each.get_name() for each in _tensors_in(self.inputs)].count(name) == 1
        )
        fits = result.donor.get_layout() == result.layout and can_match_buffer_size(buffer, result)
        return buffer if is_spare and fits else None


def _tensors_in(values: Any) -> list[Any]:
    return [each for each in flatten(values) if isinstance(each, ir.IRNode)]


def _source(value: Any) -> str:
    if isinstance(value, ir.IRNode):
        return value.codegen_reference()
    if isinstance(value, Invocation):
        return value.function + _source(value.arguments)
    return f"({', '.join(map(_source, value))})" if isinstance(value, tuple) else repr(value)
