"""`python -m bn_ext`: what is installed, and whether it works on each device."""

import platform
import sys

import torch

import bn_ext
from bn_ext import _kernels
from bn_ext._kernels import self_check
from bn_ext._torch import names


def check(device: torch.device) -> tuple[bool, str]:
    """Whether a layer trains on the kernels of this device and they agree with stock, and how."""
    with bn_ext.explain() as explanation:
        bn_ext.BatchNorm1d(8, device=device)(torch.randn(32, 8, device=device)).sum().backward()
    if explanation.fallbacks:
        return False, f"the kernels did not run: {explanation.fallbacks[0]}"
    error = self_check.largest_error(device)
    return error < self_check.TOLERANCE, f"kernels, largest relative error {error:.1e}"


def main() -> int:
    module = _kernels.module
    losses = [feature.describe_loss() for feature in names.FEATURES if feature.missing]
    print(f"bn_ext {bn_ext.__version__}")
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}")
    print(f"CPU kernels: {module.instruction_set()} (of {', '.join(module.instruction_sets())})")
    print(f"CUDA kernels: {module.cuda_architectures or 'not compiled'}")
    print(f"torch's private names: {'; '.join(losses) or 'all found'}")
    failures = 0
    for device in ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]:
        try:
            passed, detail = check(torch.device(device))
        except RuntimeError as error:
            passed, detail = False, str(error)
        print(f"self-check on {device}: {'passed' if passed else 'FAILED'} ({detail})")
        failures += not passed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
