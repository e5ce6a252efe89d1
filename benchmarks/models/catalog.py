"""Every model by name. Each entry builds a stock model and the arguments of one call."""

import functools
from collections.abc import Callable

from benchmarks.models.dropout import DROPOUT_MODELS
from benchmarks.models.frozen import FROZEN_MODELS
from benchmarks.models.networks import NETWORKS, Example
from benchmarks.models.public import PUBLIC_MODELS, SAMPLES, SIDE

MODELS: dict[str, Callable[[], Example]] = {
    **{name: functools.partial(build, SAMPLES, SIDE) for name, build in PUBLIC_MODELS.items()},
    **NETWORKS,
    **DROPOUT_MODELS,
    **FROZEN_MODELS,
}
