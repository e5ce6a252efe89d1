"""Converting other people's norms and containers."""
