"""`summary`: what a model gains from bn_ext."""
