"""What bn_ext needs of Dynamo and Inductor."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from bn_ext._torch.names import GRAPH_FUSION, GRAPHS, INDUCTOR_FUSION, SMALL_CALLS


def _assert_now(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


_OWN_TENSOR_TYPES = (
    Tensor,
    torch.nn.Parameter,
    GRAPHS.find("torch._subclasses.fake_tensor:FakeTensor"),
    GRAPHS.find("torch._subclasses.functional_tensor:FunctionalTensor"),
)
# Raises a RuntimeError when the graph runs, unless the tensor is true.
assert_in_graph = GRAPHS.find("torch:_assert_async", _assert_now)
share_memory = GRAPH_FUSION.find("torch._C:_is_alias_of")
# The public function imports Dynamo, which takes a second.
outside_compiled_graphs = SMALL_CALLS.find("torch:_disable_dynamo", torch.compiler.disable)
# What Inductor's code allocates with. It goes past the dispatcher.
empty_strided_cpu = SMALL_CALLS.find("torch._C:_dynamo.guards._empty_strided_cpu")


def constant_while_compiling[Function](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_foreign_subclass(value: Any) -> bool:
    """Whether it is a tensor of a class that is neither plain nor the compiler's own."""
    return isinstance(value, Tensor) and type(value) not in _OWN_TENSOR_TYPES


def size_hint(size: Any) -> int | None:
    """The value that a size has in the example, if any. Asking does not tie the graph to it."""
    return getattr(size.node, "hint", None) if isinstance(size, torch.SymInt) else size


@contextlib.contextmanager
def never_recomputed() -> Iterator[None]:
    """Has the compiler keep for backward the results of what is traced inside the block."""
    # A tracer has imported this module by now. Importing it with bn_ext would import sympy.
    mode = torch.fx.experimental.proxy_tensor.get_proxy_mode()
    nodes: Any = [] if mode is None else mode.tracer.graph.nodes
    before = len(nodes)
    yield
    for node in list(nodes)[before:]:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


@functools.cache
def rewrite_before_autograd(targets: tuple[Any, ...], rewrite: Callable[[Node], None]) -> None:
    """Has Inductor call `rewrite` on each node with one of `targets`, before it differentiates."""
    find = INDUCTOR_FUSION.find
    # No other list of patterns runs at that stage unless the user's configuration names it.
    patterns = find("torch._inductor.fx_passes.pre_grad:efficient_conv_bn_eval_pass")
    register = find("torch._inductor.pattern_matcher:register_graph_pattern")
    any_call_of = find("torch._inductor.pattern_matcher:CallFunctionVarArgs")
    node_of = find("torch._inductor.pattern_matcher:Match.output_node")
    for target in () if INDUCTOR_FUSION.missing else targets:
        register(any_call_of(target), pass_dict=patterns)(lambda match, *_: rewrite(node_of(match)))


def export_module_as(kind: type) -> None:
    """Has torch.export note `kind` as the class of the running module. Quantizers match on that."""
    tracer = getattr(torch.fx.experimental.proxy_tensor.get_proxy_mode(), "tracer", None)
    if stack := getattr(tracer, "module_stack", None):
        innermost = next(reversed(stack))
        stack[innermost] = stack[innermost][0], kind
