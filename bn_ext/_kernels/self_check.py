"""Compares the kernels with stock on a device, in a few milliseconds."""

import torch
from torch import Tensor

from bn_ext import _kernels
from bn_ext._spec.call import Call

TOLERANCE = 1e-4
# Between them they take each kind of launch on a GPU: blocks that own their channels and blocks
# that share them by ticket, in both layouts, and the update after several ghost batches.
_SHAPES = ((32, 64), (8, 4, 64), (33, 5), (8192, 8), (20000, 8), (4, 2, 20000))
_CASES = (*((shape, None) for shape in _SHAPES), ((64, 8), 32))


def largest_error(device: torch.device) -> float:
    """The largest relative error in small training steps. The random state stays as it is."""
    generator = torch.Generator().manual_seed(0)
    errors = []
    for shape, ghost_batch_size in _CASES:
        input, gradient = torch.randn(2, *shape, generator=generator, dtype=torch.float32) + 1
        # Without the correlation, the weight's gradient could be too near zero to compare.
        gradient += input / 2
        exact = _stock_step(input.double(), gradient.double(), ghost_batch_size)
        found = _our_step(input.to(device), gradient.to(device), ghost_batch_size)
        for ours, stock in zip(found, exact, strict=True):
            errors.append((ours.cpu() - stock).abs().max() / stock.abs().max())
    return torch.stack(errors).max().item()


def _our_step(input: Tensor, gradient: Tensor, ghost_batch_size: int | None) -> list[Tensor]:
    weight, mean, var = input.new_ones(3, input.shape[1])
    call = Call(ghost_batch_size=ghost_batch_size, running_mean=mean, running_var=var)
    operands = input, weight, None, None, call._replace(training=True, update=True)
    output, statistics = _kernels.module.forward(*operands)
    needed = True, True, False, False
    found = _kernels.module.backward(*operands, statistics, gradient, needed, None, None, False)
    return [output, *(each for each in found if each is not None), mean, var]


def _stock_step(input: Tensor, gradient: Tensor, ghost_batch_size: int | None) -> list[Tensor]:
    """It calls stock's backward itself, since autograd may be busy with the caller's."""
    weight, mean, var = (input.new_ones(input.shape[1]) for _ in range(3))
    size, pieces = ghost_batch_size or len(input), []
    for x, grad_y in zip(input.split(size), gradient.split(size), strict=True):
        y, *saved = torch.native_batch_norm(x, weight, None, mean, var, True, 0.1, 1e-5)
        grad_x, grad_weight, _ = torch.ops.aten.native_batch_norm_backward(
            grad_y, x, weight, None, None, *saved, True, 1e-5, [True, True, False]
        )
        pieces.append((y, grad_x, grad_weight))
    outputs, grad_inputs, grad_weights = zip(*pieces, strict=True)
    return [torch.cat(outputs), torch.cat(grad_inputs), torch.stack(grad_weights).sum(0), mean, var]
