"""`python -m bn_ext`: what is installed, and whether it works on each device."""

import platform
import sys

import torch

from bn_ext import BatchNorm1d, __version__, _kernels, explain
from bn_ext._graph.inductor import extension
from bn_ext._torch import names

_SHAPES = ((300, 37), (6, 5, 419), (40000, 3))
_TOLERANCE = 1e-4


def _step(
    layer: torch.nn.Module, input: torch.Tensor, gradient: torch.Tensor
) -> list[torch.Tensor]:
    input = input.clone().requires_grad_()
    output = layer(input)
    gradients = torch.autograd.grad(output, [input, *layer.parameters()], gradient)
    return [each.detach().cpu().double() for each in (output, *gradients, *layer.buffers())]


def self_check(device: str) -> tuple[bool, str]:
    """Compares training steps on the kernels with stock's in float64."""
    generator = torch.Generator().manual_seed(0)
    errors = []
    with explain() as explanation:
        for shape in _SHAPES:
            input, gradient = torch.randn(2, *shape, generator=generator) + 3
            ours = _step(
                BatchNorm1d(shape[1], device=device), input.to(device), gradient.to(device)
            )
            exact = _step(
                torch.nn.BatchNorm1d(shape[1]).double(), input.double(), gradient.double()
            )
            errors += [
                (a - b).abs().max() / b.abs().max() for a, b in zip(ours, exact, strict=True)
            ]
    worst = torch.stack(errors).max().item()
    path = (
        f"without the kernels: {explanation.fallbacks[0]}" if explanation.fallbacks else "kernels"
    )
    return worst < _TOLERANCE, f"{path}, largest relative error {worst:.1e}"


def main() -> int:
    module = _kernels.module
    print(f"bn_ext {__version__}")
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}")
    print(f"CPU kernels: {module.instruction_set()} (of {', '.join(module.instruction_sets())})")
    print(f"CUDA kernels: {module.cuda_architectures or 'not compiled'}")
    print(f"torch's private names: {names.lack_of(names.MISSING) or 'all found'}")
    print(f"folding under Inductor: {extension.describe()}")
    failures = 0
    for device in ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]:
        try:
            passed, detail = self_check(device)
        except RuntimeError as error:
            passed, detail = False, str(error)
        print(f"self-check on {device}: {'passed' if passed else 'FAILED'} ({detail})")
        failures += not passed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
