"""What a node of Dynamo's graph computes, and whose memory it shares."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._pytree import tree_leaves

# A string is a method of the tensor.
_ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, "relu", "relu_"), "relu"),
    F.relu6: "relu6",
    F.silu: "silu",
}

# To the arguments of a norm, by name.
Changes = dict[str, Any] | None


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _argument(node: Node, position: int, name: str, default: Any) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def as_activation(node: Node) -> Changes:
    if node.target in _ACTIVATIONS:
        return {"activation": _ACTIVATIONS[node.target]}
    if node.target in (F.leaky_relu, F.leaky_relu_):
        slope = _argument(node, 1, "negative_slope", 0.01)
        if isinstance(slope, int | float):
            return {"activation": "leaky_relu", "negative_slope": float(slope)}
    if node.target is F.gelu and node.kwargs in ({}, {"approximate": "none"}):
        return {"activation": "gelu"}
    # This is how nn.ReLU6 does it.
    bounds = _argument(node, 1, "min_val", -1), _argument(node, 2, "max_val", 1)
    return {"activation": "relu6"} if node.target is F.hardtanh and bounds == (0, 6) else None


def are_alike(first: Node, second: Node) -> bool:
    """In strides too, since they decide those of the sum."""
    a, b = _value(first), _value(second)
    return (
        isinstance(a, Tensor)
        and type(a) is type(b)
        and (a.dtype, a.device, a.layout) == (b.dtype, b.device, b.layout)
        and statically_known_true(sym_eq((a.shape, a.stride()), (b.shape, b.stride())))
    )


def are_aliases(node: Node, other: Node) -> bool:
    return any(
        isinstance(each, Tensor) and torch._C._is_alias_of(each, _value(node))  # type: ignore[attr-defined]
        for each in tree_leaves(_value(other))
    )


def is_seen_outside(node: Any) -> bool:
    """Whether its memory may end up as that of an input or an output of the graph."""
    graph = node.graph
    shared = [*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="get_attr")]
    shared += graph.output_node().all_input_nodes
    if not isinstance(_value(node), Tensor) or any(are_aliases(node, each) for each in shared):
        return True
    # What is made from one tensor may be a mere copy, which Inductor leaves out.
    sources = [each for each in node.all_input_nodes if isinstance(_value(each), Tensor)]
    return len(sources) == 1 and not as_activation(node) and is_seen_outside(sources[0])
