"""`torch.compile(model, backend="bn_ext")`: every norm on the kernels, and the rest run eagerly.

pyproject.toml registers it as an entry point.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from bn_ext._dispatch import entry
from bn_ext._graph import fusion, nodes, operators
from bn_ext._memory.block import followed
from bn_ext._module.options import WithOptions
from bn_ext._spec.call import Call
from bn_ext._torch import compiler, distributed, names
from bn_ext._torch.modules import StockBatchNorm

# The names of each function's leading arguments.
_STOCK_NORMS: dict[Any, tuple[str, ...]] = {
    F.batch_norm: ("input", "running_mean", "running_var", "weight", "bias"),
    torch.batch_norm: ("input", "weight", "bias", "running_mean", "running_var"),
}
_DEFAULTS = {"weight": None, "bias": None, "training": False, "momentum": 0.1, "eps": 1e-5}


def compile_graph(
    module: GraphModule, example_inputs: list[Any], *, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """The only option is "fuse_dropout", whose masks differ from stock's for the same seed."""
    options = dict(options or {})
    with_dropout = bool(options.pop("fuse_dropout", False))
    if options:
        raise ValueError(f"the bn_ext backend has no option {next(iter(options))!r}")
    if names.KERNELS.missing or names.GRAPHS.missing:
        return module.forward
    _warn_of_sharded_norms()
    # A checkpoint or a branch has a graph of its own.
    for each in module.modules():
        if isinstance(each, GraphModule):
            _rewrite(each, with_dropout)
    return functools.partial(followed, module.forward)


def _warn_of_sharded_norms() -> None:
    """Warns if FSDP2 has sharded a stock norm by itself, which Dynamo runs outside every graph."""
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    for kind in [] if sharded is None else sharded.__subclasses__():
        if issubclass(kind, StockBatchNorm) and not issubclass(kind, WithOptions):
            warnings.warn(
                "The bn_ext backend cannot reach a stock norm that FSDP2 shards by itself. "
                "Call bn_ext.convert(model) before fully_shard.",
                stacklevel=1,
            )


def _rewrite(module: GraphModule, with_dropout: bool) -> None:
    graph = module.graph
    for node in list(graph.nodes):
        if node.op == "call_function" and node.target in _STOCK_NORMS:
            _adopt(node)
    norms = [node for node in graph.nodes if node.target in fusion.NORMS]
    for norm in norms:
        fusion.fuse_neighbours(norm, with_dropout)
    for norm in norms:
        norm.target = _run_norm
    for node in graph.find_nodes(op="call_function", target=F.dropout) if with_dropout else ():
        node.target = entry.dropout
    for node in graph.find_nodes(
        op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint
    ):
        node.target = _run_checkpointed
    module.recompile()


def _adopt(node: Node) -> None:
    """Turns stock's function into our operator."""
    names = (*_STOCK_NORMS[node.target], "training", "momentum", "eps")
    given: dict[str, Any] = (
        _DEFAULTS | dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    )
    given.pop("cudnn_enabled", None)
    operands = given.pop("input"), given.pop("weight"), given.pop("bias"), None
    buffers = [nodes.value_of(given[name]) for name in ("running_mean", "running_var")]
    # A tensor subclass may have a batch norm of its own, and stock has an error for the other case.
    is_subclass = any(compiler.is_foreign_subclass(nodes.value_of(each)) for each in operands)
    if is_subclass or any(each is not None and each.requires_grad for each in buffers):
        return
    call = Call(**given, update=given["training"])
    if call.training is True and _counts_a_batch(count := node.prev):
        call = call._replace(num_batches_tracked=count.args[0])  # type: ignore[arg-type]
        node.graph.erase_node(count)
    node.target, node.args, node.kwargs = operators.train, (*operands, *call, *operators.ALONE), {}


def _counts_a_batch(node: Node) -> bool:
    """Whether the node adds to a layer's counter, as stock does just before it normalizes."""
    if node.target != "add_" or node.users or node.kwargs or node.args[1:] != (1,):
        return False
    counter: Any = node.args[0]
    value = nodes.value_of(counter)
    return "num_batches_tracked" in counter.name and value.dtype == torch.int64 and not value.dim()


def _run_norm(input: Tensor, weight: Any, bias: Any, residual: Any, *rest: Any) -> Tensor:
    *fields, group_name, _, _ = rest
    return entry.normalize(
        input, weight, bias, residual, Call._make(fields), distributed.group_named(group_name)
    )


def _run_checkpointed(module: GraphModule, *arguments: Any, **options: Any) -> Any:
    """Replaces torch's checkpoint operator, which keeps every result when it is run eagerly."""
    if context_fn := module.meta.get("_checkpoint_context_fn"):
        options["context_fn"] = context_fn
    options["use_reentrant"] = False
    return checkpoint(module, *arguments, **options)
