"""Folds into a norm's kernels the sum and the activation directly after it, or a ReLU before it.

This runs before autograd, on the graph as Dynamo recorded it, so backward is fused too. That graph
still has in-place operators, and so nothing is moved past another node.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch._inductor.fx_passes.pre_grad import efficient_conv_bn_eval_pass
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, register_graph_pattern
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._pytree import tree_leaves

from .. import operators
from ..call import Call

_NORMS = (operators.train, operators.evaluate)
_NAMES = ("input", "weight", "bias", "residual", *Call._fields)
# A string is a method of the tensor.
_ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, "relu", "relu_"), "relu"),
    F.relu6: "relu6",
    F.silu: "silu",
}
_SUMS = (operator.add, torch.add, "add")
_SUMS_IN_PLACE = (operator.iadd, "add_")

Changes = dict[str, Any] | None


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _argument(node: Node, position: int, name: str, default: Any) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def _as_activation(node: Node) -> Changes:
    if node.target in _ACTIVATIONS:
        return {"activation": _ACTIVATIONS[node.target]}
    if node.target in (F.leaky_relu, F.leaky_relu_):
        slope = _argument(node, 1, "negative_slope", 0.01)
        if isinstance(slope, int | float):
            return {"activation": "leaky_relu", "negative_slope": float(slope)}
    if (
        node.target is F.gelu
        and node.kwargs.get("approximate", "none") == "none"
        and "out" not in node.kwargs
    ):
        return {"activation": "gelu"}
    # This is how nn.ReLU6 does it.
    bounds = _argument(node, 1, "min_val", -1), _argument(node, 2, "max_val", 1)
    return {"activation": "relu6"} if node.target is F.hardtanh and bounds == (0, 6) else None


def _as_residual(node: Node, norm: Node, arguments: dict[str, Any]) -> Changes:
    if node.target not in _SUMS + _SUMS_IN_PLACE or node.kwargs or len(node.args) != 2:
        return None
    # Padding would be zeroed after the sum, and not before it.
    if any(arguments[name] is not None for name in ("residual", "mask", "lengths")):
        return None
    first, second = node.args
    other = second if first is norm else first
    if other is norm or not isinstance(other, Node) or not _are_alike(other, norm):
        return None
    # Leaving out a write to the other tensor is safe only if nothing else can see that tensor.
    is_unseen = other.target in _NORMS and len(other.users) == 1
    if node.target in _SUMS_IN_PLACE and first is other and not is_unseen:
        return None
    return {"residual": other}


def _are_alike(first: Node, second: Node) -> bool:
    """In strides too, since they decide those of the sum."""
    a, b = _value(first), _value(second)
    return (
        isinstance(a, Tensor)
        and type(a) is type(b)
        and (a.dtype, a.device, a.layout) == (b.dtype, b.device, b.layout)
        and statically_known_true(sym_eq((a.shape, a.stride()), (b.shape, b.stride())))
    )


def _are_aliases(node: Node, other: Node) -> bool:
    return any(
        isinstance(each, Tensor) and torch._C._is_alias_of(each, _value(node))  # type: ignore[attr-defined]
        for each in tree_leaves(_value(other))
    )


def _is_seen_outside(node: Any) -> bool:
    """Whether its memory may end up as that of an input or an output of the graph."""
    graph = node.graph
    shared = [*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="get_attr")]
    shared += graph.output_node().all_input_nodes
    if not isinstance(_value(node), Tensor) or any(_are_aliases(node, each) for each in shared):
        return True
    # What is made from one tensor may be a mere copy, which Inductor leaves out.
    sources = [each for each in node.all_input_nodes if isinstance(_value(each), Tensor)]
    return len(sources) == 1 and not _as_activation(node) and _is_seen_outside(sources[0])


def _fold_followers(norm: Node) -> None:
    while list(norm.users) == [follower := norm.next] and follower.op != "output":
        arguments = dict(zip(_NAMES, norm.args, strict=True))
        if arguments["activation"] is not None:
            return
        changes = _as_activation(follower) or _as_residual(follower, norm, arguments)
        if changes is None:
            return
        # Under an activation backward reads the residual, which the model may yet change in place.
        if "activation" in changes and (residual := arguments["residual"]) is not None:
            if _is_seen_outside(residual):
                return
            # Inductor drops the copy, once the graph is free of in-place operators.
            changes["residual"] = norm.graph.call_function(torch.clone, (residual,))
        norm.args = tuple((arguments | changes).values())
        follower.replace_all_uses_with(norm)
        norm.graph.erase_node(follower)


def _fold_leading_relu(norm: Node) -> None:
    arguments = dict(zip(_NAMES, norm.args, strict=True))
    # The layer's own look at its surroundings leaves a node.
    relu = norm.prev.prev if norm.prev.target is _are_functorch_transforms_active else norm.prev
    if arguments["activation"] is not None or arguments["residual"] is not None:
        return
    if arguments["input"] is not relu or _ACTIVATIONS.get(relu.target) != "relu":
        return
    # Backward will read the ReLU's input, and the ReLU may have been meant to overwrite it.
    (source,) = relu.all_input_nodes
    if len(relu.users) > 1 or len(source.users) > 1 or _is_seen_outside(source):
        return
    if not any(_are_aliases(source, each) for each in source.all_input_nodes):
        norm.args = tuple((arguments | {"input": source, "activation": "relu_first"}).values())
        norm.graph.erase_node(relu)


def _fold(match: Match, *_: Any) -> None:
    _fold_followers(match.output_node())
    _fold_leading_relu(match.output_node())


# No other list of patterns runs before autograd unless the user's configuration names it.
for _norm in _NORMS:
    register_graph_pattern(CallFunctionVarArgs(_norm), pass_dict=efficient_conv_bn_eval_pass)(_fold)
