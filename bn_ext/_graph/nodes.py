"""What a node of Dynamo's graph computes, and whose memory it shares."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from bn_ext._spec import activations
from bn_ext._torch import compiler, modes, tensors

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
_RESULTS = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)

# New values for the arguments of a norm, by name. None if a node cannot be fused.
type Changes = dict[str, Any] | None


def value_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def as_activation(node: Node) -> Changes:
    if node.op not in ("call_function", "call_method"):
        return None
    fused = activations.of_function(node.target, node.args, dict(node.kwargs))
    return fused and {"activation": fused[0], "negative_slope": fused[1]}


def is_idle_dropout(node: Node) -> bool:
    if node.target not in _DROPOUTS:
        return False
    return argument(node, 1, "p", 0.5) == 0 or argument(node, 2, "training", True) is False


def dropout_probability(node: Node) -> float | None:
    """The probability of a training call of `F.dropout`, if it is a valid constant."""
    if node.target is not F.dropout or argument(node, 2, "training", True) is not True:
        return None
    p = argument(node, 1, "p", 0.5)
    return float(p) if isinstance(p, int | float) and 0 <= p <= 1 else None


def are_alike(first: Node, second: Node) -> bool:
    """Whether two tensors agree in type, shape and strides. The strides decide those of a sum."""
    a, b = value_of(first), value_of(second)
    return (
        isinstance(a, Tensor)
        and type(a) is type(b)
        and (a.dtype, a.device, a.layout) == (b.dtype, b.device, b.layout)
        and statically_known_true(sym_eq((a.shape, a.stride()), (b.shape, b.stride())))
    )


def are_aliases(node: Node, other: Node) -> bool:
    return any(
        isinstance(a, Tensor) and isinstance(b, Tensor) and compiler.share_memory(a, b)
        for a in tensors.leaves(value_of(node))
        for b in tensors.leaves(value_of(other))
    )


def reads_memory_of(node: Node, other: Node) -> bool:
    return any(are_aliases(each, other) for each in node.all_input_nodes)


def has_hidden_effect(node: Node) -> bool:
    """Whether the node gives no value, and so is there for an effect, like entering `no_grad`."""
    # Dynamo records our layers' own check for torch.func, which has none.
    if node.op in ("placeholder", "get_attr") or node.target is modes.is_transforming:
        return False
    return not any(isinstance(each, _RESULTS) for each in tensors.leaves(value_of(node)))


def between(first: Node, last: Node) -> Iterator[Node]:
    while (first := first.next) is not last:
        yield first


def may_change_after(tensor: Node, start: Node) -> bool:
    """Whether a later node may write to the tensor. A view cannot be told from a write."""
    return any(
        reads_memory_of(node, tensor) and (has_hidden_effect(node) or are_aliases(node, tensor))
        for node in between(start, start.graph.output_node())
    )


def is_seen_outside(node: Any) -> bool:
    """Whether its memory may end up as that of an input or an output of the graph."""
    graph = node.graph
    shared = [*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="get_attr")]
    shared += graph.output_node().all_input_nodes
    if not isinstance(value_of(node), Tensor) or any(are_aliases(node, each) for each in shared):
        return True
    # What is made from one tensor may be a mere copy, which Inductor leaves out.
    sources = [each for each in node.all_input_nodes if isinstance(value_of(each), Tensor)]
    return len(sources) == 1 and not as_activation(node) and is_seen_outside(sources[0])
