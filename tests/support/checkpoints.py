"""The kinds of activation checkpoint."""

import functools

import torch
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

aten = torch.ops.aten
POLICIES = {
    "mul": [aten.mul.Tensor],
    "add": [aten.add.Tensor],
    "allocations": [aten.empty_like.default, aten.new_empty.default, aten._to_copy.default],
    "nothing": [],
    "everything": lambda *_, **__: True,
    "ours": lambda _, operator, *__, **___: operator.namespace == "bn_ext",
}


def selectively(function, policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, POLICIES[policy])
    return functools.partial(checkpoint, function, use_reentrant=False, context_fn=contexts)


def gradients(function, layer, input):
    input = input.clone().requires_grad_()
    return torch.autograd.grad(function(input).square().sum(), [input, *layer.parameters()])


def composed(module):
    composable_checkpoint(module)
    return module


def wrapped(reentrant):
    return lambda inner: functools.partial(checkpoint, inner, use_reentrant=reentrant)


CHECKPOINTS = {
    "reentrant": wrapped(True),
    "non-reentrant": wrapped(False),
    "reentrant, twice": lambda inner: wrapped(True)(wrapped(True)(inner)),
    "non-reentrant, twice": lambda inner: wrapped(False)(wrapped(False)(inner)),
    "non-reentrant in reentrant": lambda inner: wrapped(True)(wrapped(False)(inner)),
    "composable": composed,
    "selective": lambda inner: selectively(inner, "mul"),
    "compiled inside": lambda inner: wrapped(False)(torch.compile(inner)),
    "compiled outside": lambda inner: torch.compile(wrapped(False)(inner)),
    "backend": lambda inner: torch.compile(wrapped(False)(inner), backend="bn_ext"),
}
