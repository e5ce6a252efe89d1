"""Builds bn_ext._C from csrc/ with CMake. The metadata is in pyproject.toml."""

from setuptools import setup

setup(cmake_source_dir="csrc")
