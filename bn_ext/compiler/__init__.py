"""The compiler's route: the kernels as registered operators, and the passes that work on them."""
