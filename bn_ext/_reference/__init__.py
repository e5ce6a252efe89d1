"""The layer in PyTorch's operators, for the calls that the kernels do not take."""
