"""Speed and accuracy beside PyTorch's. See `python -m benchmarks --help`."""
