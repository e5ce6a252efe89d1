"""Folds into a norm's kernels the sum and the activation that take its output, or a ReLU before it.

This runs on the graph as Dynamo recorded it, before autograd, so backward is fused too. That graph
still has in-place operators, so a norm moves only past nodes that touch none of its tensors.
"""

import operator
from typing import Any

import torch
from torch.fx import Node

from bn_ext._graph import nodes, operators
from bn_ext._graph.nodes import Changes

NORMS = (operators.train, operators.evaluate)
_SUMS = (operator.add, torch.add, "add")
_SUMS_IN_PLACE = (operator.iadd, "add_")


def fold(norm: Node) -> None:
    while len(norm.users) == 1 and _fold_follower(norm, next(iter(norm.users))):
        pass
    _fold_leading_relu(norm)


def _arguments(norm: Node) -> dict[str, Any]:
    return dict(zip(operators.ARGUMENTS, norm.args, strict=True))


def _fold_follower(norm: Node, follower: Node) -> bool:
    arguments = _arguments(norm)
    if follower.op == "output" or arguments["activation"] is not None:
        return False
    changes: Changes = {}
    if not nodes.is_idle_dropout(follower):
        changes = nodes.as_activation(follower) or _as_residual(follower, norm, arguments)
    if changes is None or not _can_wait_for(norm, follower):
        return False
    # Under an activation backward reads the residual, which must then stay as it is.
    residual = arguments["residual"] if "activation" in changes else None
    if residual is not None and nodes.is_seen_outside(residual):
        return False
    follower.prepend(norm)
    if residual is not None and nodes.may_change_after(residual, follower):
        with norm.graph.inserting_before(norm):
            changes["residual"] = norm.graph.call_function(torch.clone, (residual,))
    norm.args = tuple((arguments | changes).values())
    norm.meta["example_value"] = nodes.value_of(follower)
    follower.replace_all_uses_with(norm)
    norm.graph.erase_node(follower)
    return True


def _can_wait_for(norm: Node, follower: Node) -> bool:
    return not any(
        nodes.has_hidden_effect(node)
        or any(nodes.reads_memory_of(node, own) for own in norm.all_input_nodes)
        for node in nodes.between(norm, follower)
    )


def _as_residual(node: Node, norm: Node, arguments: dict[str, Any]) -> Changes:
    if node.target not in _SUMS + _SUMS_IN_PLACE or node.kwargs or len(node.args) != 2:
        return None
    # Padding would be zeroed after the sum, and not before it.
    if any(arguments[name] is not None for name in ("residual", "mask", "lengths")):
        return None
    first, second = node.args
    other = second if first is norm else first
    if other is norm or not isinstance(other, Node) or not nodes.are_alike(other, norm):
        return None
    # Leaving out a write to the other tensor is safe only if nothing else can see that tensor.
    is_unseen = other.target in NORMS and len(other.users) == 1
    if node.target in _SUMS_IN_PLACE and first is other and not is_unseen:
        return None
    return {"residual": other}


def _fold_leading_relu(norm: Node) -> None:
    arguments = _arguments(norm)
    relu = arguments["input"]
    if arguments["activation"] is not None or arguments["residual"] is not None:
        return
    if (nodes.as_activation(relu) or {}).get("activation") != "relu":
        return
    # Backward will read the ReLU's input, and the ReLU may have been meant to overwrite it.
    (source,) = relu.all_input_nodes
    if len(relu.users) > 1 or len(source.users) > 1 or nodes.is_seen_outside(source):
        return
    # A view's base may be used elsewhere, and a ReLU between two norms goes to the first.
    if nodes.reads_memory_of(source, source) or source.target in NORMS:
        return
    if not any(map(nodes.has_hidden_effect, nodes.between(relu, norm))):
        norm.args = tuple((arguments | {"input": source, "activation": "relu_first"}).values())
        norm.graph.erase_node(relu)
