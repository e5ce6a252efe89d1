"""Checks that a developer runs by hand, through `make`."""
