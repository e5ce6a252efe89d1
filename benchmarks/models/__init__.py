"""The models that the suites measure. Importing them imports no library but torch."""
