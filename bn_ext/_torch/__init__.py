"""torch's private names. No other part of the package uses one."""
