"""Teaches Inductor our operators, on import."""

import torch

# Both rest on private names. A later Inductor calls the operators as it would anyone's.
if torch.__version__ < "2.15.0.dev0":
    from . import lowering, patterns  # noqa: F401
