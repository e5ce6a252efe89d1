"""The native module, and which calls and devices it serves. This file loads it."""

import importlib
import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any


def _load() -> Any:
    name = "bn_ext._C"
    if importlib.util.find_spec(name) is None:
        raise ImportError(
            f"bn_ext's native module is missing from {Path(__file__).parents[1]}. If that is a "
            "source checkout, it hides the installed package: run from another folder, or build in "
            "place with `pip install -e .`. Otherwise reinstall bn_ext for this version of Python."
        )
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"bn_ext's native module does not load: {error}") from error
    if forced := os.environ.get("BN_EXT_CPU"):
        try:
            module.use_instruction_set(forced)
        except ValueError as error:
            raise ImportError(f"BN_EXT_CPU: {error}") from None
    return module


if TYPE_CHECKING:
    import bn_ext._C as _C

    module = _C
else:
    module = _load()
