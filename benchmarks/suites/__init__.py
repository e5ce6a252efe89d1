"""One comparison in each module. Its `run` takes the settings and yields rows of results."""
