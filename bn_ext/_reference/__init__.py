"""The plain-torch route: the layer in PyTorch's operators, for what the kernels cannot take."""
