"""What the suites share: settings, checks, timing, counting memory, and the report."""
