"""Folds into a norm's kernels the sum and the activation directly after it, or a ReLU before it.

This runs before autograd, on the graph as Dynamo recorded it, so backward is fused too. That graph
still has in-place operators, and so nothing is moved past another node.
"""

import operator
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active
from torch._inductor.fx_passes.pre_grad import efficient_conv_bn_eval_pass
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, register_graph_pattern
from torch.fx import Node

from .. import operators
from ..call import Call
from .nodes import Changes, are_aliases, are_alike, as_activation, is_seen_outside

_NORMS = (operators.train, operators.evaluate)
_NAMES = ("input", "weight", "bias", "residual", *Call._fields)
_SUMS = (operator.add, torch.add, "add")
_SUMS_IN_PLACE = (operator.iadd, "add_")


def _as_residual(node: Node, norm: Node, arguments: dict[str, Any]) -> Changes:
    if node.target not in _SUMS + _SUMS_IN_PLACE or node.kwargs or len(node.args) != 2:
        return None
    # Padding would be zeroed after the sum, and not before it.
    if any(arguments[name] is not None for name in ("residual", "mask", "lengths")):
        return None
    first, second = node.args
    other = second if first is norm else first
    if other is norm or not isinstance(other, Node) or not are_alike(other, norm):
        return None
    # Leaving out a write to the other tensor is safe only if nothing else can see that tensor.
    is_unseen = other.target in _NORMS and len(other.users) == 1
    if node.target in _SUMS_IN_PLACE and first is other and not is_unseen:
        return None
    return {"residual": other}


def _fold_followers(norm: Node) -> None:
    while list(norm.users) == [follower := norm.next] and follower.op != "output":
        arguments = dict(zip(_NAMES, norm.args, strict=True))
        if arguments["activation"] is not None:
            return
        changes = as_activation(follower) or _as_residual(follower, norm, arguments)
        if changes is None:
            return
        # Under an activation backward reads the residual, which the model may yet change in place.
        if "activation" in changes and (residual := arguments["residual"]) is not None:
            if is_seen_outside(residual):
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
    if arguments["input"] is not relu or as_activation(relu) != {"activation": "relu"}:
        return
    # Backward will read the ReLU's input, and the ReLU may have been meant to overwrite it.
    (source,) = relu.all_input_nodes
    if len(relu.users) > 1 or len(source.users) > 1 or is_seen_outside(source):
        return
    if not any(are_aliases(source, each) for each in source.all_input_nodes):
        norm.args = tuple((arguments | {"input": source, "activation": "relu_first"}).values())
        norm.graph.erase_node(relu)


def _fold(match: Match, *_: Any) -> None:
    _fold_followers(match.output_node())
    _fold_leading_relu(match.output_node())


# No other list of patterns runs before autograd unless the user's configuration names it.
for _norm in _NORMS:
    register_graph_pattern(CallFunctionVarArgs(_norm), pass_dict=efficient_conv_bn_eval_pass)(_fold)
