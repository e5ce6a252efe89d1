"""Fuses into a norm the sum, the activation and the dropout after it, or a ReLU before it.

This runs on the graph as Dynamo recorded it, before autograd, so backward is fused too. That graph
still has in-place operators, so a norm moves only past nodes that touch none of its tensors.
"""

import operator
from typing import Any

import torch
from torch.fx import Node

from bn_ext._graph import nodes, operators
from bn_ext._graph.nodes import Changes
from bn_ext._torch import names

NORMS = (operators.train, operators.evaluate)
_SUMS = (operator.add, torch.add, "add")
_SUMS_IN_PLACE = (operator.iadd, "add_")


def fuse_neighbours(norm: Node, with_dropout: bool = False) -> None:
    if names.GRAPH_FUSION.missing:
        return
    while len(norm.users) == 1 and _fuse_follower(norm, next(iter(norm.users))):
        pass
    _fuse_leading_relu(norm)
    if with_dropout and len(norm.users) == 1:
        _fuse_dropout(norm, next(iter(norm.users)))


def _arguments(norm: Node) -> dict[str, Any]:
    return dict(zip(operators.ARGUMENTS, norm.args, strict=True))


def _fuse_follower(norm: Node, follower: Node) -> bool:
    arguments = _arguments(norm)
    if follower.op == "output" or arguments["activation"] is not None or arguments["dropout"]:
        return False
    changes: Changes = {}
    if not nodes.is_idle_dropout(follower):
        changes = nodes.as_activation(follower) or _as_residual(follower, norm, arguments)
    if changes is None or not _can_wait_for(norm, follower):
        return False
    if changes.get("activation", "relu") != "relu" and _keeps_no_input(norm, arguments):
        return False
    # Under an activation backward reads the residual, which must then stay as it is.
    residual = arguments["residual"] if "activation" in changes else None
    if residual is not None and nodes.is_seen_outside(residual):
        return False
    if residual is not None and nodes.may_change_after(residual, follower):
        with norm.graph.inserting_before(follower):
            changes["residual"] = norm.graph.call_function(torch.clone, (residual,))
    _take_over(norm, follower, changes)
    return True


def _keeps_no_input(norm: Node, arguments: dict[str, Any]) -> bool:
    """Whether the norm is frozen, and its input may therefore change before backward.

    Any activation but a ReLU would have to keep that input.
    """
    weight = nodes.value_of(arguments["weight"])
    is_frozen = not arguments["training"] and (weight is None or not weight.requires_grad)
    return is_frozen and nodes.value_of(norm).requires_grad


def _fuse_dropout(norm: Node, follower: Node) -> None:
    arguments, probability = _arguments(norm), nodes.dropout_probability(follower)
    if not probability or arguments["dropout"] or not _can_wait_for(norm, follower):
        return
    if arguments["activation"] is None or not _keeps_no_input(norm, arguments):
        _take_over(norm, follower, {"dropout": probability})


def _take_over(norm: Node, follower: Node, changes: dict[str, Any]) -> None:
    """Moves the norm to its follower's place, with these changes to its arguments."""
    follower.prepend(norm)
    norm.args = tuple((_arguments(norm) | changes).values())
    norm.meta["example_value"] = nodes.value_of(follower)
    follower.replace_all_uses_with(norm)
    norm.graph.erase_node(follower)


def _can_wait_for(norm: Node, follower: Node) -> bool:
    """Whether the norm can run in its follower's place, after the nodes between them."""
    # All norms share the flag, and none writes it.
    tensors = set(norm.all_input_nodes) - {_arguments(norm)["update_flag"]}
    return not any(
        nodes.has_hidden_effect(node) or any(nodes.reads_memory_of(node, own) for own in tensors)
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


def _fuse_leading_relu(norm: Node) -> None:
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
