"""Defines operators that take a norm's operands and the fields of a `Call`."""

import typing
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bn_ext._spec.call import BUFFERS, Call

library = torch.library.Library("bn_ext", "DEF")

# torch.compile's caches on disk know an operator by its name alone. With a hash of our source in
# the name, they cannot serve a graph that another release traced.
_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
_REVISION = f"v{zlib.crc32(b''.join(map(Path.read_bytes, _SOURCES))):08x}"

OPERANDS = ("input", "weight", "bias", "residual")
GRADIENT_ARGUMENTS = (
    "Tensor grad_output, Tensor statistics, bool[] needed, ScalarType? bias_dtype, "
)


def _schema_type(name: str, mutates: bool) -> str:
    annotation = Call.__annotations__[name]
    kind, *is_optional = typing.get_args(annotation) or (annotation,)
    alias = f"({'abcd'[BUFFERS.index(name)]}!)" if mutates and name in BUFFERS else ""
    return (Tensor.__name__ if kind is Tensor else kind.__name__) + alias + "?" * len(is_optional)


def define(
    name: str,
    returns: str,
    *tags: torch.Tag,
    mutates: bool = False,
    leading: str = "",
    trailing: str = "",
) -> Any:
    """A new operator, with `leading` and `trailing` arguments. `mutates` the buffers, if told."""
    fields = ", ".join(f"{_schema_type(field, mutates)} {field}" for field in Call._fields)
    arguments = f"{leading}Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, {fields}"
    schema = f"{name}.{_REVISION}({arguments}{trailing}) -> {returns}"
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    return getattr(getattr(torch.ops.bn_ext, name), _REVISION)


def define_kernel(
    name: str, returns: str, kernel: Callable[..., Any], fake: Callable[..., Any], **schema: Any
) -> Any:
    """A new operator that runs `kernel`. That and `fake` get the fields as one last `Call`.

    There is no autograd kernel, so a compiled graph pays for one trip through the dispatcher.
    """

    def with_call(function: Callable[..., Any]) -> Callable[..., Any]:
        count = len(Call._fields)
        return lambda *given: function(*given[:-count], Call._make(given[-count:]))

    # Whether to update, and with which limits for `renorm`, is decided on the host at each call.
    # A CUDA graph would replay one decision for ever.
    tags = [torch.Tag.cudagraph_unsafe] if schema.get("mutates") else []
    operator = define(name, returns, torch.Tag.flexible_layout, *tags, **schema)
    library.impl(operator, with_call(kernel), "CompositeExplicitAutograd")
    library.impl(operator, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(operator, with_call(fake), lib=library)
    return operator
