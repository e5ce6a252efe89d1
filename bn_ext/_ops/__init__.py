"""The kernels under autograd, as registered operators, and around collectives."""
