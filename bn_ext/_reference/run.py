"""Checks a call, and runs it on stock's operator or, if that cannot express it, on the formula."""

import functools
from typing import Any

from torch import Tensor

from bn_ext._reference import formula, stock
from bn_ext._reference.surroundings import surround
from bn_ext._spec import checks
from bn_ext._spec.call import Call


def run(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    call: Call,
    group: Any = None,
    is_repeat: bool = False,
) -> Tensor:
    """The call's output. `is_repeat` marks a checkpoint's second pass, which must not update."""
    checks.check_extras(input, residual, call)
    checks.check_length_range(input, call)
    given: dict[str, Any] = {"weight": weight, "bias": bias, "call": call, "is_repeat": is_repeat}
    if group is None and stock.can_express(call):
        normalize = functools.partial(stock.normalize, **given)
        return surround(normalize, input, residual, call, is_stocks=True)
    if not checks.is_ordinary(input, weight, bias, call, synchronized=group is not None):
        stock.raise_its_error(input, weight, bias, call)
    normalize = functools.partial(formula.normalize, **given, group=group)
    return surround(normalize, input, residual, call)
