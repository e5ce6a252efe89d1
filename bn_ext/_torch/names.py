"""Looks up torch's private names, any of which a later torch may drop.

If one is missing, every call goes through PyTorch's operators. A stand-in therefore has to serve
only that route, and where it cannot know the answer it gives the cautious one.
"""

import pkgutil
import warnings
from typing import Any

import torch

# Each is written "module:attribute".
USED: list[str] = []
MISSING: list[str] = []
_ABSENT = object()


def _look_up(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return _ABSENT


def exists(name: str) -> bool:
    return _look_up(name) is not _ABSENT


def find(name: str, stand_in: Any = None) -> Any:
    USED.append(name)
    if (found := _look_up(name)) is not _ABSENT:
        return found
    MISSING.append(name)
    return stand_in


def lack_of(missing: list[str]) -> str | None:
    """Says which names are missing, if any are."""
    listed = ", ".join(name.replace(":", ".") for name in missing)
    return f"torch {torch.__version__} lacks {listed}" if missing else None


def warn_of_lack(consequence: str, missing: list[str]) -> None:
    if missing:
        warnings.warn(
            f"{lack_of(missing)}, so bn_ext {consequence}. The results are the same, and slower. "
            "Upgrade bn_ext.",
            stacklevel=2,
        )
