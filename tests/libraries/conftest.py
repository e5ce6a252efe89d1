"""Imports the libraries that need help with it, so that the tests can import them as usual."""

from benchmarks.models.libraries import import_library

import_library("torch_geometric")
import_library("monai")
