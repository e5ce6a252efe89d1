"""`fold`: a copy of a model for inference, with its norms folded into weights."""
