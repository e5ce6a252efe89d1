"""Imports other people's libraries, with what some of them miss on the newest torch and Python."""

import importlib
import typing
from typing import Any

import torch

# PyG and MONAI call these as they are imported, and torch 2.16 has neither.
_TORCHSCRIPT = ("script", "interface")


def import_library(name: str) -> Any:
    """`importlib.import_module`. The stand-ins for TorchScript are gone again when it returns."""
    if name.startswith("torch_geometric"):
        # Its layers leave out an argument that has had no default since Python 3.15.
        evaluate = typing._eval_type  # type: ignore[attr-defined]
        evaluate.__defaults__ = evaluate.__defaults__ or ((),)
    missing = [each for each in _TORCHSCRIPT if not hasattr(torch.jit, each)]
    for each in missing:
        setattr(torch.jit, each, lambda decorated: decorated)
    try:
        return importlib.import_module(name)
    finally:
        for each in missing:
            delattr(torch.jit, each)
