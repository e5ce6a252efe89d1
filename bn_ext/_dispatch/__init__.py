"""Chooses the route of a call, once, and runs it there."""
