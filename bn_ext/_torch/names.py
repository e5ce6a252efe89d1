"""Looks up torch's private names, any of which a later torch may drop.

Each name belongs to one feature, and its loss costs only that feature. The name's stand-in gives
the cautious answer, so results stay right.
"""

import dataclasses
import pkgutil
import warnings
from typing import Any

import torch


@dataclasses.dataclass
class Feature:
    """Something that bn_ext can do only while torch has certain private names."""

    loss: str  # completes the sentence "torch lacks a name, so bn_ext ..."
    used: list[str] = dataclasses.field(default_factory=list)
    missing: list[str] = dataclasses.field(default_factory=list)

    def find(self, name: str, stand_in: Any = None) -> Any:
        """The object with this name, written "module:attribute", or else `stand_in`."""
        self.used.append(name)
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            self.missing.append(name)
            if len(self.missing) == 1:
                warnings.warn(f"{self.describe_loss()}. Upgrade bn_ext.", stacklevel=2)
            return stand_in

    def describe_loss(self) -> str:
        listed = ", ".join(name.replace(":", ".") for name in self.missing)
        return f"torch {torch.__version__} lacks {listed}, so bn_ext {self.loss}"


KERNELS = Feature("uses PyTorch's operators in place of its kernels")
MODES = Feature("uses PyTorch's operators under a dispatch mode or a function mode")
SMALL_CALLS = Feature("takes a little longer for each call")
TRANSFORMS = Feature("cannot update running statistics under a torch.func transform")
CHECKPOINTS = Feature("fuses nothing in containers, and cannot checkpoint `renorm`")
CONTAINERS = Feature("fuses nothing in containers")
SAVE_MEMORY = Feature("saves no memory in `save_memory`")
GRAPHS = Feature("leaves its norms to the compiler, in PyTorch's operators")
GRAPH_FUSION = Feature("fuses no neighbours into the norms of a compiled graph")
INDUCTOR_FUSION = Feature("fuses no neighbours into its kernels under Inductor")
SYNC_IN_GRAPHS = Feature("breaks a compiled graph at each SyncBatchNorm")
FEATURES = (
    *(KERNELS, MODES, SMALL_CALLS, TRANSFORMS, CHECKPOINTS, CONTAINERS, SAVE_MEMORY),
    *(GRAPHS, GRAPH_FUSION, INDUCTOR_FUSION, SYNC_IN_GRAPHS),
)
