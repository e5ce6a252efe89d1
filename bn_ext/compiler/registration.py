"""Defines operators that take a norm's operands and the fields of a `Call`."""

import typing
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..call import BUFFERS, Call

library = torch.library.Library("bn_ext", "DEF")

# torch.compile's caches on disk know an operator by its name alone. With a hash of our source in
# the name, they cannot serve a graph that another release traced.
_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
_REVISION = f"v{zlib.crc32(b''.join(map(Path.read_bytes, _SOURCES))):08x}"

OPERANDS = ("input", "weight", "bias", "residual")
ARGUMENTS = (*OPERANDS, *Call._fields)


def _schema_type(name: str, mutates: bool) -> str:
    annotation = Call.__annotations__[name]
    kind, *is_optional = typing.get_args(annotation) or (annotation,)
    alias = f"({'abc'[BUFFERS.index(name)]}!)" if mutates and name in BUFFERS else ""
    return (Tensor.__name__ if kind is Tensor else kind.__name__) + alias + "?" * len(is_optional)


def define(
    name: str, returns: str, *tags: torch.Tag, mutates: bool = False, leading: str = ""
) -> Any:
    """`mutates` declares the buffers as written. `leading` holds arguments before the operands."""
    fields = ", ".join(f"{_schema_type(field, mutates)} {field}" for field in Call._fields)
    arguments = f"{leading}Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, {fields}"
    schema = f"{name}.{_REVISION}({arguments}) -> {returns}"
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    return getattr(getattr(torch.ops.bn_ext, name), _REVISION)
