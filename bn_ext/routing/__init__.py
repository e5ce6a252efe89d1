"""Chooses the route of a call, and differentiates the calls that the kernels take."""
