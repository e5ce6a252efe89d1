"""Synchronization: statistics over the batches of several processes."""
