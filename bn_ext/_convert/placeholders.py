"""Turns the placeholders in pickles of release 0.1.0 back into the activations they replaced."""

import itertools
from typing import Any

from torch import nn

from bn_ext.layers import FusedBatchNorm


class Placeholder(nn.Identity):
    """Holds the place of an activation that the norm before it applies."""

    original: tuple[nn.Module]

    def extra_repr(self) -> str:
        return repr(self.original[0])


def norms_with_placeholders(model: nn.Module) -> list[tuple[Any, Placeholder]]:
    return [
        (norm, follower)
        for container in model.modules()
        if isinstance(container, nn.Sequential)
        for norm, follower in itertools.pairwise(container)
        if isinstance(norm, FusedBatchNorm) and isinstance(follower, Placeholder)
    ]


def restore_activations(model: nn.Module) -> None:
    for norm, placeholder in norms_with_placeholders(model):
        norm._set_options({"activation": None, "negative_slope": 0.01})
        # In place, since a slice of the container shares the placeholder.
        (activation,) = vars(placeholder).pop("original")
        placeholder.__class__ = type(activation)  # type: ignore[assignment]
        vars(placeholder).update(vars(activation) | vars(placeholder))
