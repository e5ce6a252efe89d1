"""torch.distributed's internals."""

from typing import Any

import torch

from bn_ext._torch.names import SYNC_IN_GRAPHS

if torch.distributed.is_available():
    _resolve_group = SYNC_IN_GRAPHS.find(
        "torch.distributed.distributed_c10d:_resolve_process_group"
    )
    functional_collectives = torch.ops._c10d_functional
    # A namespace of operators exists even when it is empty.
    for _name in ("all_to_all_single", "all_gather_into_tensor", "all_reduce", "wait_tensor"):
        SYNC_IN_GRAPHS.find(f"torch:ops._c10d_functional.{_name}")


def group_named(name: str | None) -> Any:
    return None if name is None else _resolve_group(name)


def is_ddp_shadowing_finished_ranks() -> bool:
    """Whether the running DistributedDataParallel lets ranks go on after others have run out."""
    wrapper = getattr(torch.nn.parallel.DistributedDataParallel, "_active_ddp_module", None)
    joining = getattr(wrapper, "_join_config", None)
    return joining is not None and joining.enable and not joining.throw_on_early_termination
